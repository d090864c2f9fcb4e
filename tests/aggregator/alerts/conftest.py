import pytest
from support.leader import run_wsgi_app
from werkzeug import Request, Response

SECRET_PATH = "/hooks/s3cr3t"


class Receiver:
    """A webhook receiver. `before_response` runs while the request is pending."""

    def __init__(self):
        self.documents, self.status, self.url = [], 204, ""
        self.before_response = lambda: None

    @Request.application
    def handle_request(self, request):
        self.documents.append(request.json)
        self.before_response()
        return Response(status=self.status, headers={"Location": "/elsewhere"})


@pytest.fixture
def receiver():
    receiver = Receiver()
    with run_wsgi_app(receiver.handle_request) as url:
        receiver.url = url + SECRET_PATH
        yield receiver
