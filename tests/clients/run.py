"""Runs real agents through `belay` while their provider fails for one turn. See README.md."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import rules
import streams

HERE = Path(__file__).resolve().parent
BELAY, CLIENTS, ONLY = str(Path(sys.argv[1]).resolve()), Path(sys.argv[2]).resolve(), sys.argv[3:]
QUESTION, ANSWER = "Look up two keys.", "Both keys have been looked up."
TOOLS = {"lookup": ("key", "k{}"), "exec": ("input", 'text("value-of-k{}")'), "Bash": ("command", "echo value-of-k{}")}
CODEX = ["codex", "exec", "--skip-git-repo-check", "-c", "analytics.enabled=false", "-c", "check_for_update_on_startup=false"]
AGENTS = {
    **{name: ("responses", ["python", HERE / "agent.py", name]) for name in ("agents_sdk", "pydantic_ai", "langgraph")},
    "vercel": ("responses", ["node", HERE / "agent.mjs"]),
    "codex": ("responses", CODEX),
    "claude_code": ("messages", ["claude", "--allowedTools=Bash(echo:*)", "-p"]),
}


class Provider(BaseHTTPRequestHandler):
    """The first provider fails the turn after the first tool result."""

    def do_POST(self):
        trial, who = self.server, self.path.split("/")[1]
        api = self.path.split("?")[0].rsplit("/", 1)[1].replace("completions", "chat")
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        try:
            tools, results = getattr(rules, api)(json.loads(text), trial.issued[who] if api == "responses" else who == "backup")
            assert QUESTION in text and all(f"value-of-k{n}" in it for n, it in enumerate(results)), f"history was lost: {results}"
            assert not results or who == "first" or "Step 0 looks up a key." in text, "an earlier answer was lost"
        except (AssertionError, KeyError, ValueError) as error:
            trial.refusals.append(f"{who}: {error!r}")
            return self.refuse(400, str(error))
        turn, cuts = len(results), False
        if who == "first" and turn == 1:
            cuts, trial.fault = trial.fault == "cut", "down"
            if not cuts:
                return self.refuse(503, "The service is unavailable.")
        trial.turns.append(f"{who}{turn}")
        known = [(tool, *TOOLS[name]) for tool in tools if (name := tool["name"].split("__")[-1]) in TOOLS]
        call = next(((tool, {key: value.format(turn)}) for tool, key, value in known if turn < 2), None)
        words = [f"Step {turn} ", "looks up ", "a key."] if call else [ANSWER[:9], ANSWER[9:]]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in getattr(streams, api)(f"{who}{len(trial.turns)}", words, call, trial.issued[who]):
            data = event if event == "[DONE]" else json.dumps(event)
            name = f"event: {event['type']}\n" if api != "chat" else ""
            self.wfile.write(f"{name}data: {data}\n\n".encode())
            time.sleep(0.01)
            if cuts and '"looks up "' in data:
                return

    def refuse(self, status, message):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"type": "error", "error": {"type": "invalid_request_error" if status == 400 else "api_error", "message": message}}).encode())

    def log_message(self, *_):
        pass


def run(agent, backup, fault, home):
    (first, command), server = AGENTS[agent], ThreadingHTTPServer(("127.0.0.1", 0), Provider)
    server.fault, server.turns, server.refusals, server.issued = fault, [], [], {"first": set(), "backup": set()}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = f"listen = '127.0.0.1:{port}'\nroutes.'*' = {{ backends = ['first', 'backup'], stream = '{'resume' if fault == 'cut' else 'live'}' }}\n"
    for who, api in (("first", first), ("backup", backup)):
        dialect = "anthropic" if api == "messages" else "openai"
        config += f"backends.{who} = {{ url = 'http://127.0.0.1:{server.server_port}/{who}/v1', dialect = '{dialect}', model = '{who}', speaks = ['{api}'] }}\n"
    (home / "belay.toml").write_text(config)
    url = f"http://127.0.0.1:{port}"
    env = {
        "PATH": f"{CLIENTS}/py/bin:{CLIENTS}/node_modules/.bin:/usr/bin:/bin", "HOME": str(home), "CLIENTS": str(CLIENTS),
        "OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "PYTHONDONTWRITEBYTECODE": "1",
        **dict.fromkeys(["OPENAI_API_KEY", "CODEX_API_KEY", "ANTHROPIC_AUTH_TOKEN"], "made-up"),
        **dict.fromkeys(["OPENAI_AGENTS_DISABLE_TRACING", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"], "1"),
    }
    command = command + (["-c", f"openai_base_url='{url}/v1'"] if agent == "codex" else [])
    with subprocess.Popen([BELAY, "serve", "--config", home / "belay.toml"], env={}, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as belay:
        belay.stderr.readline()
        try:
            done = subprocess.run([*command, QUESTION], env=env, cwd=home, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
        finally:
            belay.kill()
            server.shutdown()
    is_well = ANSWER in done.stdout and server.turns.count("backup1") == 1 and not server.refusals
    print("ok    " if is_well else "FAILED", agent, backup, fault, *server.turns, flush=True)
    if not is_well:
        print(server.refusals, done.stdout[-400:], done.stderr[-1200:], sep="\n")
    return is_well


assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this with a network of loopback only"
passed = []
for agent in ONLY or AGENTS:
    for backup in ("chat", "responses") if agent == "claude_code" else ("chat", "messages", "responses"):
        for fault in ("down", "cut"):
            # Codex will not work in a home inside the temporary folder.
            with tempfile.TemporaryDirectory(dir=os.path.expanduser("~"), ignore_cleanup_errors=True) as home:
                passed.append(run(agent, backup, fault, Path(home)))
print(f"{sum(passed)} of {len(passed)} conversations finished")
sys.exit(not all(passed))
