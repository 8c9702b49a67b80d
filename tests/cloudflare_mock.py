"""A loopback server that answers as Cloudflare's API reference says Workflows does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ACCOUNT, WORKFLOW, TOKEN = "0123456789abcdef" * 2, "billing", "made-up-cloudflare-token"


def success(result, **headers):
    return 200, {"success": True, "errors": [], "messages": [], "result": result}, headers


def failure(status, code, message, **headers):
    errors = [{"code": code, "message": message}]
    return status, {"success": False, "errors": errors, "messages": [], "result": None}, headers


NO_INSTANCE = failure(404, 10400, "workflows.api.error.instance.not_found")


class _Handler(BaseHTTPRequestHandler):
    def parse_request(self):
        is_valid = super().parse_request()
        self.server.requests.append((self.command, self.path))
        return is_valid

    def do_GET(self):
        status, body, headers = self.server.answer(self.path, self.headers["Authorization"])
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


class CloudflareMock(ThreadingHTTPServer):
    """`instances` holds statuses by id. Answers in `scripted` go first, one to a request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/client/v4"
        self.instances, self.scripted, self.requests = {}, [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, authorization):
        if self.scripted:
            return self.scripted.pop(0)
        match [unquote(part) for part in urlsplit(path).path.split("/")[1:]]:
            case ["client", "v4", "accounts", account, "workflows", workflow, *rest]:
                if (account, authorization) != (ACCOUNT, f"Bearer {TOKEN}"):
                    return failure(403, 10000, "Authentication error")
                if workflow != WORKFLOW:
                    return failure(404, 10200, "workflows.api.error.workflow.not_found")
                if not rest:
                    return success({"name": workflow})
                if len(rest) == 2 and rest[0] == "instances":
                    status = self.instances.get(rest[1])
                    return success({"status": status, "steps": []}) if status else NO_INSTANCE
        return failure(404, 7003, "No route for that URI")
