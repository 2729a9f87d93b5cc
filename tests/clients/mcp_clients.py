"""Puts real MCP clients in front of `belay mcp`, and kills the reference servers behind it. See README.md."""

import asyncio
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

import streams

HERE = Path(__file__).resolve().parent
BELAY, CLIENTS, ONLY = str(Path(sys.argv[1]).resolve()), Path(sys.argv[2]).resolve(), sys.argv[3:]
KILLS, MARK = 100, "behind-belay"


def environment(home):
    return {"PATH": f"{CLIENTS}/node_modules/.bin:/usr/bin:/bin", "HOME": str(home), "CLIENTS": str(CLIENTS), "TRIAL": MARK}


def servers(home):
    return {"everything": ["mcp", "--", "mcp-server-everything"], "filesystem": ["mcp", "--", "mcp-server-filesystem", str(home)]}


def processes(words):
    """The processes of this trial whose command has `words`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command, variables = (process / "cmdline").read_bytes(), (process / "environ").read_bytes()
        except OSError:
            continue
        if words.encode() in command and (MARK.encode() in variables or b"BELAY_TREE" in command):
            found.append((int(process.name), command.split(b"\0")[0].decode()))
    return found


def kill_server():
    for number, program in processes("bin/mcp-server-"):
        if program.endswith("node"):
            os.kill(number, signal.SIGKILL)
            return True


def killer(done):
    for _ in range(KILLS):
        time.sleep(random.uniform(0, 2))
        while not kill_server():
            time.sleep(0.01)
    done.touch()


async def python_client(arguments, home):
    """Reads and writes until the killing is over. Each write adds its own number to a file."""
    told, server = {"reads": [], "writes": []}, StdioServerParameters(command=BELAY, args=arguments, env=environment(home))
    with open(os.devnull, "w") as log:
        async with Client(stdio_client(server, errlog=log)) as client:
            await client.list_tools()
            (home / "ready").touch()
            calls = json.loads((home / "calls.json").read_text())
            while not (home / "done").exists():
                number = str(len(told["reads"]))
                results = await asyncio.gather(*(client.call_tool(name, json.loads(json.dumps(it).replace("#", number))) for name, it in calls))
                for kind, result in zip(told, results):
                    told[kind].append(result.content[0].text if result.is_error else None)
                await asyncio.sleep(0.02)
    return told


def node_client(arguments, home):
    done = subprocess.run(["node", HERE / "mcp_client.mjs", BELAY, *arguments], env=environment(home), capture_output=True, text=True, check=True)
    return json.loads(done.stdout)


def under_fire(client, server, home):
    file = home / "ledger.txt"
    file.write_text("END")
    calls = {
        "everything": [("trigger-long-running-operation", {"duration": 0.05, "steps": 2})],
        "filesystem": [("read_text_file", {"path": str(file)}), ("edit_file", {"path": str(file), "edits": [{"oldText": "END", "newText": "# END"}]})],
    }
    (home / "calls.json").write_text(json.dumps(calls[server]))

    def kill_once_ready():
        while not (home / "ready").exists():
            time.sleep(0.01)
        killer(home / "done")

    threading.Thread(target=kill_once_ready, daemon=True).start()
    told = asyncio.run(python_client(servers(home)[server], home)) if client == "python" else node_client(servers(home)[server], home)
    written, unanswered = file.read_text().split()[:-1], [it for it in told["reads"] if it]
    lost = [it for it in told["writes"] if it and "unknown" in it]
    is_truthful = all(written.count(str(number)) in ([1] if not it else [0, 1] if it in lost else [0]) for number, it in enumerate(told["writes"]))
    note = f"{len(told['reads'])} reads, {len(unanswered)} unanswered; {len(told['writes'])} writes, {len(lost)} reported lost"
    return is_truthful and not unanswered, f"{note} {unanswered[:1] or ''}"


class Model(BaseHTTPRequestHandler):
    """Uses one tool of each server, kills one, uses both again, and then says what it has read."""

    def do_POST(self):
        trial, api = self.server, self.path.split("?")[0].rsplit("/", 1)[1]
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        turn = text.count('"tool_result"') + text.count('"custom_tool_call_output"')
        call = None
        if turn == 2:
            kill_server(), kill_server()
        if turn < 4:
            name, arguments = [("mcp__everything__echo", {"message": "one"}), ("mcp__filesystem__read_text_file", {"path": str(trial.file)})][turn % 2]
            script = f"text(await tools.{name}({json.dumps(arguments)}))"
            call = ({"name": name}, arguments) if api == "messages" else ({"name": "exec", "type": "custom"}, {"input": script})
        words = [f"Read {text.count('Echo: one')} and {text.count('in the file')}."]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in getattr(streams, api)(f"turn{turn}", words, call, set()):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def do_GET(self):
        self.send_error(426)

    def log_message(self, *_):
        pass


def coding_agent(client, home):
    model = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    model.file, url = home / "note.txt", f"http://127.0.0.1:{model.server_port}"
    model.file.write_text("in the file")
    threading.Thread(target=model.serve_forever, daemon=True).start()
    config = {name: {"command": BELAY, "args": arguments, "env": environment(home)} for name, arguments in servers(home).items()}
    if client == "claude_code":
        command = ["claude", f"--mcp-config={json.dumps({'mcpServers': config})}", "--allowedTools=mcp__everything,mcp__filesystem", "-p"]
    else:
        settings = [f"openai_base_url='{url}/v1'", "analytics.enabled=false", "check_for_update_on_startup=false", "features.enable_request_compression=false"]
        for name, it in config.items():
            settings += [f"mcp_servers.{name}.{key}={json.dumps(value)}" for key, value in (("command", BELAY), ("args", it["args"]), ("env.TRIAL", MARK), ("required", True))]
        command = ["codex", "exec", "--skip-git-repo-check", *(part for it in settings for part in ("-c", it))]
    env = {
        **environment(home), "ANTHROPIC_BASE_URL": url, **dict.fromkeys(["CODEX_API_KEY", "ANTHROPIC_AUTH_TOKEN"], "made-up"),
        **dict.fromkeys(["DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"], "1"),
    }
    done = subprocess.run([*command, "Use the tools."], env=env, cwd=home, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=90)
    model.shutdown()
    counts = [int(it.strip(".")) for it in done.stdout.split() if it.strip(".").isdigit()]
    return len(counts) == 2 and min(counts) >= 2, done.stdout.strip()[-200:] or done.stderr[-600:]


assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this with a network of loopback only"
passed = []
for client in ONLY or ("python", "typescript", "claude_code", "codex"):
    for server in ("everything", "filesystem") if client in ("python", "typescript") else ("both",):
        # Codex will not work in a home inside the temporary folder.
        with tempfile.TemporaryDirectory(dir=os.path.expanduser("~"), ignore_cleanup_errors=True) as home:
            is_well, note = coding_agent(client, Path(home)) if server == "both" else under_fire(client, server, Path(home))
        time.sleep(2)
        left = processes("mcp-server-") + processes("BELAY_TREE")
        passed.append(is_well and not left)
        print("ok    " if passed[-1] else "FAILED", client, server, note, *left, flush=True)
sys.exit(not all(passed))
