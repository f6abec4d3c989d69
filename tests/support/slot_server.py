"""A stand-in for a model server: OpenAI's chat interface over a fixed number of slots, with no model behind it.

It answers with the prompt in capitals. Words in the prompt or in `user` tell it how to misbehave, such as `sleep=2` or `status=500`.
Each request that it ends is a line of `--log`: when it got its slot, when it ended, its status, and its prompt.
"""

import argparse
import asyncio
import json
import os
import re
import signal
import time

from aiohttp import web


class SlotServer:
    def __init__(self, options):
        self.options, self.slots = options, asyncio.Semaphore(options.slots)
        self.log = open(options.log, "a", buffering=1) if options.log else None  # noqa: SIM115

    async def health(self, _request):
        return web.Response()

    async def models(self, request):
        return self.refusal(request) or web.json_response({"data": [{"id": name} for name in self.options.models]})

    async def chat(self, request):
        if refusal := self.refusal(request):
            return refusal
        asked = await request.json()
        prompt = asked["messages"][-1]["content"]
        words = dict(re.findall(r"(\w+)=(\S+)", f"{prompt} {asked.get('user', '')}"))
        if self.options.refuse and self.slots.locked():
            return self.answer(time.time(), 429, prompt)
        async with self.slots:
            began = time.time()
            self.obey(words)
            while "await" in words and words["await"] not in os.listdir(self.options.folder):
                await asyncio.sleep(0.05)
            if "sleep" in words:
                await asyncio.sleep(float(words["sleep"]))
            return self.answer(
                began, int(words.get("status", 200)), prompt, json.dumps(asked) if "echo" in words else words.get("say")
            )

    def obey(self, words):
        """Each `fault` happens only once, whichever server gets it."""
        if "touch" in words:
            os.mkdir(os.path.join(self.options.folder, words["touch"]))
        if "fault" in words:
            try:
                os.mkdir(os.path.join(self.options.folder, f"has-{words['fault']}"))
            except FileExistsError:
                return
            print("the engine is dead", flush=True)
            signal.raise_signal(signal.SIGSTOP if words["fault"] == "freeze" else signal.SIGKILL)

    def refusal(self, request):
        if self.options.key and (given := request.headers.get("Authorization")) != f"Bearer {self.options.key}":
            return web.json_response({"error": {"message": f"wrong key: {given}"}}, status=401)

    def answer(self, began, status, prompt, text=None):
        if self.log:
            print(json.dumps([began, time.time(), status, prompt]), file=self.log)
        if status != 200:
            return web.json_response({"error": {"message": "cannot do that"}}, status=status)
        choice = {
            "message": {"content": text or prompt.upper()},
            "finish_reason": "length" if "cut=" in prompt else "stop",
        }
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}})


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=os.environ.get("OUTLAST_SERVICE_PORT"))
    parser.add_argument("--key", default=os.environ.get("VLLM_API_KEY"))
    parser.add_argument("--slots", type=int, default=64)
    parser.add_argument("--refuse", action="store_true", help="answer 429 when every slot is taken")
    parser.add_argument("--models", nargs="*", default=["stand-in"])
    parser.add_argument("--folder", default=".")
    parser.add_argument("--log")
    server, app = SlotServer(options := parser.parse_args()), web.Application()
    app.add_routes(
        [
            web.get("/health", server.health),
            web.get("/v1/models", server.models),
            web.post("/v1/chat/completions", server.chat),
        ]
    )
    print("the model is loaded", flush=True)
    web.run_app(
        app, host="127.0.0.1", port=options.port, backlog=4096, access_log=None, print=None, shutdown_timeout=0.1
    )


if __name__ == "__main__":
    main()
