"""`strata run MODEL` in a pseudo-terminal, with no config file."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import termios
import time

import pyte
import pytest
from running import STRATA, strata, workers_of
from scripted_model import write_reciter
from tiny_models import FEW_EXPERTS

SCRIPTS = {
    "muse": [b"<think>", b"\nPondering.\n", b"</think>", b"\n\nIt is **sure**", b"."],
    "ok": [b"Fine", b"."],
}
# A message that ends in "?" makes the template fail with what it was given, which the chat then prints.
TEMPLATE = (
    "{% if messages[-1].content.endswith('?') %}{% set seen = namespace(all='') %}"
    "{% for m in messages %}{% set seen.all = seen.all ~ m.role ~ '=' ~ m.content.replace('\\n', '+') %}"
    "{% set seen.all = seen.all ~ '/' ~ (m.reasoning_content or '').strip() ~ ' ' %}{% endfor %}"
    "{{ raise_exception(seen.all ~ 'thinking=' ~ enable_thinking) }}{% endif %}"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}"
)


class Terminal:
    def __init__(self, master, process):
        self.master, self.process = master, process
        self.screen, self.raw = pyte.Screen(240, 80), b""
        self._stream = pyte.ByteStream(self.screen)
        self.screen.write_process_input = self.type  # answers the question where the cursor is

    def type(self, text):
        os.write(self.master, text.encode())

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text
            with contextlib.suppress(OSError):  # the other end has closed
                if select.select([self.master], [], [], 0.05)[0]:
                    self.raw += (data := os.read(self.master, 1 << 16))
                    self._stream.feed(data)

    def enter(self, text):
        """Returns what the screen gained by the time of the next prompt."""
        row = self.screen.cursor.y
        self.type(text + "\r")
        self.wait_for(lambda: self.screen.cursor.y > row and self.is_at_prompt())
        return "\n".join(line.rstrip() for line in self.screen.display[row:])

    def is_at_prompt(self):
        return self.screen.display[self.screen.cursor.y].rstrip() == ">"

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    metadata = {"tokenizer.chat_template": TEMPLATE, "general.sampling.temp": 0.0}
    path = tmp_path_factory.mktemp("reciter") / "reciter.gguf"
    return write_reciter(tiny_gguf("qwen3moe", **FEW_EXPERTS), path, SCRIPTS, metadata)


@pytest.fixture
def terminal(model, tmp_path):
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (80, 240))
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {
        "TERM": "xterm"
    }
    command = [STRATA, "run", model, "--set", "device=[]"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True, **ends) as process:
        os.close(slave)
        try:
            terminal = Terminal(master, process)
            terminal.wait_for(terminal.is_at_prompt)
            yield terminal
        finally:
            process.kill()
            os.close(master)


def test_a_conversation(terminal):
    assert "/system [TEXT]" in terminal.enter("/help")
    assert "not a command" in terminal.enter("/hlep")
    terminal.enter("/system Be brief")
    answer = terminal.enter("\x1b[200~one\r\ntwo [[muse]]\x1b[201~")  # a paste
    assert "Pondering.\n\nIt is sure.\n" in answer and "tokens/s" in answer
    assert b"\x1b[2mPondering" in terminal.raw and b"\x1b[1msure" in terminal.raw
    terminal.enter("/think off")
    sent = "system=Be brief/ user=one+two [[muse]]/ assistant=It is **sure**./Pondering. user=so?/"
    assert f"{sent} thinking=False" in terminal.enter("so?")
    terminal.enter("/new")
    assert "system=Be brief/ user=a+b?/ " in terminal.enter("dropped\x03a\x1b\rb?")  # Ctrl-C, then Alt-Enter
    terminal.type("/exit\r")
    terminal.wait_for(lambda: terminal.process.poll() is not None)
    assert terminal.process.returncode == 0


def test_a_dead_worker_ends_the_wait_for_the_keyboard(terminal):
    workers_of(terminal.process.pid)["primary"].send_signal(signal.SIGKILL)
    terminal.wait_for(lambda: "was killed by SIGKILL" in terminal.text)
    assert terminal.process.wait(30) == 1


def test_through_pipes_the_reasoning_goes_to_standard_error(model, tmp_path):
    typed = "[[muse]]\n[[ok]]\nso?\n/exit\n[[ok]]\n"
    done = strata("run", model, "--set", "device=[]", "--system", "Be brief", input=typed, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "It is **sure**.\nFine.\n")
    assert "\nPondering." in done.stderr and "system=Be brief/" in done.stderr
