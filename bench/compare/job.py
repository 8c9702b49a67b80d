"""The work that every tool is given. It does next to nothing, so what is timed is the tool."""

import base64
import os
import signal
import time

finished = []  # when each step of this process returned
fatal_step = None


def step(number):
    if number == fatal_step:
        time.sleep(1 + number / 5000)  # for tools that write in the background
        os.kill(os.getpid(), signal.SIGKILL)
    finished.append(time.perf_counter())
    return {"i": number, "status": "ok", "text": "x" * 160}


def turn(transcript):
    finished.append(time.perf_counter())
    return {"role": "assistant", "content": base64.b64encode(os.urandom(1536)).decode()}
