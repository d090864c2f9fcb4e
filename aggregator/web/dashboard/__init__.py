"""The dashboard: server-rendered HTML pages over the same rows as the API, with no script."""

import shlex

from flask import Blueprint, Flask, Response, url_for

from ... import presentation
from ..base_app import get_server_context
from .authentication import sign_out
from .page_context import render_error_page
from .routes import create_pages_blueprint

# These two blueprints require no authentication.
_presentation_blueprint = Blueprint(
    "presentation",
    __name__,
    static_folder=presentation.STATIC_DIRECTORY,
    static_url_path="/static/figures",
    template_folder=presentation.TEMPLATE_DIRECTORY,
)
_assets_blueprint = Blueprint("assets", __name__, static_folder="static")
_assets_blueprint.post("/sign-out")(sign_out)


@_presentation_blueprint.get("/favicon.ico")
def send_favicon() -> Response:
    """Browsers request this path for a response that links no icon, such as JSON."""
    return _presentation_blueprint.send_static_file("icon.svg")


def register_dashboard(app: Flask) -> None:
    """Add the dashboard's routes, templates and error page to `app`."""
    presentation.configure_environment(app.jinja_env)
    app.add_template_global(_get_asset_url, "get_asset_url")
    app.add_template_filter(shlex.quote, "quote_argument")
    for blueprint in (_presentation_blueprint, _assets_blueprint, create_pages_blueprint()):
        app.register_blueprint(blueprint)
    get_server_context(app).render_error_page = render_error_page


def _get_asset_url(filename: str) -> str:
    return url_for("presentation.static", filename=filename)
