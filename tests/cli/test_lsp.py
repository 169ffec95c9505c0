import json
import subprocess
import sys

from archdsl.cli.main import main


def test_without_pygls_the_command_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pygls", None)
    assert main(["lsp"]) == 1
    output, errors = capsys.readouterr()
    assert not output
    assert "pip install 'archdsl[lsp]'" in errors


def test_a_session_ends_quietly():
    messages = [
        {"id": 1, "method": "initialize", "params": {"capabilities": {}}},
        {"id": 2, "method": "shutdown"},
        {"method": "exit"},
    ]
    bodies = [json.dumps({"jsonrpc": "2.0", **message}) for message in messages]
    stream = "".join(f"Content-Length: {len(body)}\r\n\r\n{body}" for body in bodies)
    command = [sys.executable, "-m", "archdsl", "lsp"]
    done = subprocess.run(command, input=stream.encode(), capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"inlayHintProvider" in done.stdout
