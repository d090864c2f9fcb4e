"""What the browser tests share."""

import json
import threading
from contextlib import contextmanager, suppress

from playwright.sync_api import Error as PlaywrightError
from werkzeug.serving import make_server

from support.servers import wait_until

CHROMIUM_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run"),
]


@contextmanager
def serve_app(app):
    """Serve `app` in this process, since its reports need the test's clock."""
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05]).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


# Returns the words that overflow their card or the viewport, or that are split over two lines.
FIND_OVERFLOWING_WORDS = """() => {
  const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement, range = new Range();
    if (!parent.checkVisibility()) continue;
    if (parent.closest(".truncate, .scrollable, .point, select")) continue;
    const frame = (parent.closest(".card") ?? document.body).getBoundingClientRect();
    for (const word of node.data.matchAll(/(--)?[\\w,]+/g)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const [box, more] = range.getClientRects();
      if (box && (more || box.right > frame.right || box.left < frame.left)) found.push(word[0]);
    }
  }
  return found;
}"""


class BrowserUser:
    """Uses a page of either browser with real mouse and keyboard events."""

    def __init__(self, page):
        self.page = page

    def evaluate_on(self, selector, expression, text=""):
        """Evaluate `expression` on `e`, the first visible match that contains `text`."""
        element = (
            f"[...document.querySelectorAll({json.dumps(selector)})]"
            ".filter(e => e.checkVisibility({visibilityProperty: true, opacityProperty: true}))"
            f".find(e => e.textContent.includes({json.dumps(text)}))"
        )
        with suppress(RuntimeError, PlaywrightError):  # The page is navigating.
            return self.page.evaluate(
                f"(e => document.readyState == 'complete' && e ? {expression} : null)({element})"
            )

    def wait_for_text(self, selector, text=""):
        return wait_until(lambda: self.evaluate_on(selector, "e.textContent", text))

    def wait_for_url(self, ending):
        wait_until(lambda: (self.evaluate_on("body", "location.href") or "").endswith(ending))

    def get_box(self, selector, text=""):
        expression = "(e.scrollIntoView({block: 'nearest'}), e.getClientRects()[0].toJSON())"
        return wait_until(lambda: self.evaluate_on(selector, expression, text))

    def click(self, selector, text=""):
        box = self.get_box(selector, text)
        self.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def is_visible(self, selector):
        return bool(self.evaluate_on(selector, "true"))
