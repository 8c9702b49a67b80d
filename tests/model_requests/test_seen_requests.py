"""Each API is seen through each client, and is billed and kept as a trace."""

import asyncio
import gc
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import httpx2
import openai
import pytest
from google import genai

import wakelog
import wakelog.sync
from model_server import INPUT, OUTPUT, TOKENS, USD, Call, Error
from rig import eventually, holds, sql
from wakelog.engine.journal.log import RunLog
from wakelog.engine.journal.recorder import Recorder
from wakelog.model_requests.stored import RequestReader
from wakelog.store import storage_of

HELLO = [{"role": "user", "content": "hello"}]
CHAT = {"model": "gpt-4o", "messages": HELLO}
CLAUDE = {"model": "claude-haiku-4-5", "max_tokens": 9, "messages": HELLO}
GEMINI = {"model": "gemini-2.5-flash", "contents": "hello"}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def recorded(store, call=1, run_id="r"):
    return list(RequestReader(RunLog.load(storage_of(store), run_id)).of_call(call))


def run_step(store, function, budget=None, **options):
    step = wakelog.step(name="ask", version=1, **options)(function)

    @wakelog.workflow
    async def main():
        return await step()

    return store.run(main, run_id="r", budget=budget)


def post(model, body=CHAT, path="/chat/completions", **options):
    return httpx.post(model.url + path, json=body, verify=False, **options)


def chat(root, stream):
    with openai.OpenAI() as client:
        if not stream:
            return client.chat.completions.create(**CHAT).choices[0].message.content
        chunks = client.chat.completions.create(**CHAT, **WITH_USAGE)
        return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


async def responses(root, stream):
    async with openai.AsyncOpenAI() as client:
        reply = await client.responses.create(model="gpt-4o", input="hello", stream=stream)
        if not stream:
            return reply.output_text
        return "".join([getattr(event, "delta", "") async for event in reply])


def messages(root, stream):
    with anthropic.Anthropic(base_url=root, api_key="made-up") as client:
        if not stream:
            return client.messages.create(**CLAUDE).content[0].text
        with client.messages.stream(**CLAUDE) as reply:
            return reply.get_final_text()


def gemini(root, stream):
    with genai.Client(api_key="made-up", http_options={"base_url": root}) as client:
        if not stream:
            return client.models.generate_content(**GEMINI).text
        return "".join(chunk.text for chunk in client.models.generate_content_stream(**GEMINI))


async def gemini_async(root, stream):
    async with genai.Client(api_key="made-up", http_options={"base_url": root}).aio as client:
        if not stream:
            return (await client.models.generate_content(**GEMINI)).text
        chunks = await client.models.generate_content_stream(**GEMINI)
        return "".join([chunk.text async for chunk in chunks])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("ask", "usd"),
    [(chat, USD), (responses, USD), (messages, 0.0015), (gemini, 0.00055), (gemini_async, 0.00055)],
)
def test_each_sdk_is_billed_kept_and_answered_from_the_record(store, model, ask, usd, stream):
    def flow(version):
        step = wakelog.step(name="ask", version=version)(ask)

        @wakelog.workflow
        async def main():
            return await step(model.root, stream)

        return main

    model.compresses = True
    run = store.run(flow(1), run_id="r")
    assert (run.result, run.spent) == ("answer 1", (usd, TOKENS, 1, 0, 0))
    [(event, request, reply)] = recorded(store)
    assert (event.input_tokens, event.output_tokens, event.outcome) == (INPUT, OUTPUT, "ok")
    assert json.loads(request) == model.requests[0] and "answer 1" in json.dumps(reply)

    run = store.resume("r", flow(2))
    assert (run.result, run.spent.usd, model.served) == ("answer 1", usd, 1)
    assert [each.event.reuses for each in recorded(store, 2)] == [event.id]
    assert store.cost()["total"]["saved_by_reuse"]["usd"] == usd


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/chat/completions", CHAT),
        ("/responses", {"model": "gpt-4o", "input": "hello"}),
        ("/messages", CLAUDE),
    ],
)
def test_a_streamed_tool_call_reads_as_one_that_came_whole(store, model, path, body):
    def ask():
        post(model, body, path)
        post(model, body | WITH_USAGE, path)

    model.script = lambda _: Call("look", {"for": "a rather long word"})
    run_step(store, ask)
    texts = [json.dumps(each.reply).replace("\\", "") for each in recorded(store)]
    assert len(texts) == 2 and all('{"for": "a rather long word"}' in text for text in texts)


def test_a_stream_reaches_its_caller_as_it_arrives(store, model):
    has_first = threading.Event()
    model.after_first_event = lambda: has_first.wait(60)

    def ask():
        with httpx2.stream(
            "POST", f"{model.url}/chat/completions", json=CHAT | WITH_USAGE
        ) as reply:
            chunks = reply.iter_bytes()
            first = next(chunks)
            has_first.set()
            return first.count(b"data:"), b"[DONE]" in b"".join(chunks)

    assert run_step(store, ask).result == (1, True)


@pytest.mark.parametrize("is_read", [True, False])
def test_a_stream_without_usage_is_estimated_and_marked(store, model, is_read, caplog):
    left_open = []

    def ask():
        client = httpx.Client(verify=False)
        request = client.build_request(
            "POST", f"{model.url}/chat/completions", json=CHAT | {"stream": True}
        )
        reply = client.send(request, stream=True)
        chunks = reply.iter_bytes()
        left_open.extend([client, reply, chunks])
        return len(list(chunks) if is_read else next(chunks))

    model.script = lambda _: "word " * 400
    spent = run_step(store, ask).spent
    for each in reversed(left_open):
        each.close()
    [(event, _, _)] = recorded(store)
    assert event.estimated and spent.usd > 0 and spent.tokens == event.spent.tokens
    assert event.output_tokens == 500 if is_read else event.output_tokens > 0
    assert "its cost is an estimate" in caplog.text


def test_a_forgotten_stream_may_be_collected_in_the_middle_of_a_commit(store, model, monkeypatch):
    commit, streams, is_over = Recorder._commit, [], threading.Event()
    model.after_first_event = lambda: is_over.wait(60)  # so that the stream is still open

    def commit_and_collect(*given):
        if len(model.requests) == 2 and streams:
            streams.clear()
            gc.collect()
        return commit(*given)

    def ask():
        with openai.OpenAI() as client:
            streams.append(client.chat.completions.create(**CHAT, **WITH_USAGE))
            streams[0].cycle = streams[0]  # Only the collector can free it.
            next(streams[0])
            return [client.chat.completions.create(**CHAT).id for _ in range(2)]

    monkeypatch.setattr(Recorder, "_commit", commit_and_collect)
    run = run_step(store, ask)
    is_over.set()
    assert run.result == ["r2", "r3"] and store.get("r").spent.unknown_requests == 0
    assert sorted(event.outcome for event, _, _ in recorded(store)) == ["dropped", "ok", "ok"]


def test_an_answer_from_langchains_own_cache_is_free(store, model):
    from langchain_core.caches import InMemoryCache
    from langchain_openai import ChatOpenAI

    cached = ChatOpenAI(model="gpt-4o", cache=InMemoryCache())
    cached.invoke("hello")
    run = run_step(store, lambda: cached.invoke("hello").text)
    assert (run.result, run.spent.tokens) == ("answer 1", 0)


def test_threads_and_tasks_that_a_step_starts_are_its_own(store, model):
    async def ask():
        with ThreadPoolExecutor() as pool:
            pool.submit(post, model).result()
        (thread := threading.Thread(target=post, args=[model])).start()
        thread.join()
        await asyncio.gather(responses("", False), asyncio.to_thread(post, model))

    assert run_step(store, ask).spent.tokens == 4 * TOKENS


def test_other_traffic_and_all_outside_a_step_is_untouched(store, model):
    echo = httpx.MockTransport(lambda _: httpx.Response(200, json={"usage": {"input_tokens": 9}}))

    def ask():
        with httpx.Client(transport=echo, base_url=model.url) as client:
            client.post("/channels/7/messages", json={"content": "hello"})
            client.post("/messages/count_tokens", json=CLAUDE)
            client.post("/chat/completions", content=b"\xff no JSON")
            client.get("/responses/r1")

    post(model)
    assert run_step(store, ask).spent.tokens == 0 and recorded(store) == []


def test_a_request_that_a_transport_passes_on_counts_once(store, model):
    def ask():
        forward = httpx2.MockTransport(lambda _: httpx2.Response(200, json=post(model).json()))
        with httpx2.Client(transport=forward) as client:
            client.post("http://gateway.invalid/chat/completions", json=CHAT)

    assert run_step(store, ask).spent.tokens == TOKENS


@pytest.mark.parametrize(
    ("options", "policy", "is_kept", "tokens"),
    [
        ({"requests": "record"}, "off", True, TOKENS),
        ({"requests": "usage"}, "reuse", False, TOKENS),
        ({}, " Usage", False, TOKENS),
        ({"record_inputs": False}, "reuse", False, TOKENS),
        ({"requests": "off"}, "reuse", False, 0),
    ],
)
def test_the_step_or_the_policy_says_what_is_kept(store, model, options, policy, is_kept, tokens):
    store.policy.set("requests", policy)
    assert run_step(store, lambda: post(model).status_code, **options).spent.tokens == tokens
    assert any(each.request or each.event.request for each in recorded(store)) == is_kept


@pytest.mark.parametrize(
    "options", [{"record_inputs": False}, {"requests": "usage"}, {"requests": "off"}]
)
def test_the_prompts_of_a_step_that_keeps_none_are_not_kept_by_its_caller(store, model, options):
    @wakelog.sync.step(version=1, **options)
    def private():
        with ThreadPoolExecutor() as pool:
            pool.submit(post, model).result()

    def ask():
        private()
        post(model)

    assert run_step(store, ask).spent.tokens == 2 * TOKENS
    assert [each.request is not None for each in recorded(store)] == [False, True]


@pytest.mark.parametrize("form", ["http://{host}{path}?key={key}", "http://me:{key}@{host}{path}"])
def test_a_key_in_a_url_is_not_kept_with_the_clients_error(store, model, tmp_path, form):
    key, host = os.urandom(12).hex(), model.root.removeprefix("http://")
    model.keyed_url = form.format(host=host, path="/chat/completions", key=key)

    def ask():
        httpx.post(model.keyed_url, json=CHAT, verify=False).raise_for_status()

    model.script = lambda _: Error(400)
    run = run_step(store, ask)
    assert run.status == "failed" and key not in run.reason and not holds(tmp_path, key.encode())


def test_a_word_that_stands_in_for_a_key_is_not_masked(store, model):
    model.script = lambda _: "Is there anything else?"
    run_step(store, lambda: post(model, headers={"authorization": "Bearer anything"}).status_code)
    assert "Is there anything else?" in json.dumps(recorded(store)[0].reply)


def test_a_mode_that_does_not_exist_is_refused(store):
    with pytest.raises(wakelog.UsageError, match="one of reuse, record, usage, off"):
        wakelog.step(requests="keep")
    with pytest.raises(wakelog.UsageError, match="one of reuse, record, usage, off"):
        store.policy.set("requests", True)


def test_a_store_says_once_that_it_keeps_prompts(project, model):
    project.write("""
        import httpx

        @wakelog.step
        def ask():
            body = {"model": "gpt-4o", "messages": ["hello"]}
            httpx.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)

        @wakelog.workflow
        async def main():
            await wakelog.parallel([ask(), ask()])
    """)
    said = [project.cli("run", "flow.py:main").err for _ in range(2)]
    assert [text.count("keeps the requests") for text in said] == [1, 0]
    project.cli("policy", "set", "requests", "usage")


def test_no_key_or_secret_is_kept_and_a_reply_that_has_one_is_reused_whole(
    store, model, tmp_path, monkeypatch
):
    secret, key = f"hush-{os.urandom(8).hex()}", f"key-{os.urandom(8).hex()}"
    monkeypatch.setenv("DEPLOY_TOKEN", secret)
    body = {"model": "gpt-4o", "messages": [secret], "tools": [{"authorization": "of-a-tool"}]}

    def ask():
        said = post(model, body | WITH_USAGE, params={"key": key}, headers={"x-plan": "gold"})
        refused = post(model, headers={"authorization": f"Bearer {key}"})
        events = [json.loads(line[6:]) for line in said.text.splitlines() if "content" in line]
        text = "".join(event["choices"][0]["delta"]["content"] for event in events)
        return text == secret, refused.status_code

    model.script = lambda request: secret if "tools" in request else Error(401, f"Wrong: {key}")
    assert run_step(store, ask).result == (True, 401)
    shown = repr(recorded(store))
    assert not [word for word in (secret, key, "gold", "of-a-tool") if word in shown]
    assert shown.count("[secret]") == 4
    assert not holds(tmp_path, key.encode())
    log = RunLog.load(storage_of(store), "r")
    inline = [
        entry.inline for entry in log.storage.journal.entries("r") if b"answered" in entry.body
    ]
    assert [data[:1] for data in inline] == [b"e", b"e"]

    @wakelog.workflow(name="main")
    async def edited():
        return await wakelog.step(name="ask", version=2)(ask)()

    assert store.resume("r", edited).result == (True, 401) and model.served == 1


@pytest.mark.own_store
@pytest.mark.parametrize("shape", ["messages", "one text", "with asides"])
def test_a_long_conversation_takes_linear_space(store, model, shape):
    def ask():
        said = []
        with httpx.Client(base_url=model.url, verify=False) as client:
            for _ in range(100):
                said.append({"role": "user", "content": os.urandom(1000).hex()})
                sent = [{"content": json.dumps(said)}] if shape == "one text" else said
                client.post("/chat/completions", json={"messages": sent, "model": "gpt-4o"})
                if shape == "with asides":
                    aside = {"model": "gpt-4o", "messages": ["sum it up " * 200]}
                    client.post("/chat/completions", json=aside)

    run_step(store, ask)
    requests = recorded(store)
    assert [json.loads(each.request) for each in requests] == model.requests
    assert sum(each.event.size for each in requests) < 400_000  # of the 10 MB that were sent


@pytest.mark.both_stores
@pytest.mark.parametrize("first", ["trace", "success"])
def test_requests_expire_with_the_traces(store, model, later, first, tmp_path):
    def ask():
        post(model)
        post(model, CHAT | {"messages": [os.urandom(2000).hex()]})

    store.policy.set(f"retention.{first}", "1 day")
    run_step(store, ask)
    later(days=2)
    store.prune()
    assert [each.request is None for each in recorded(store)] == [first == "trace"] * 2
    assert sql(store, "SELECT count(*) FROM parts") == (0 if first == "trace" else 1)
    assert store.verify().ok
    store.export("r", tmp_path / "bundle")
    assert wakelog.verify_bundle(tmp_path / "bundle").ok
    later(days=40)
    store.prune()
    assert [each.request for each in recorded(store)] == [None, None]
    assert sql(store, "SELECT count(*) FROM parts") == 0
    assert store.verify().ok and store.get("r").spent.tokens == 2 * TOKENS


def test_spend_shows_while_the_attempt_runs(store, model):
    def ask():
        post(model)
        return store.get("r").spent[:2], store.describe("r")["spent"]["usd"]

    assert run_step(store, ask).result == ((USD, TOKENS), USD)


@pytest.mark.parametrize("is_before", [True, False])
def test_a_steps_own_spend_stands_for_its_requests(store, model, is_before):
    def ask():
        if is_before:
            wakelog.spend(usd=0.001, tokens=5)
        post(model)
        if not is_before:
            wakelog.spend(usd=0.001, tokens=5)

    assert run_step(store, ask).spent[:2] == store.get("r").spent[:2] == (0.001, 5)


@pytest.mark.both_stores
def test_what_a_thread_spends_after_its_timeout_is_counted(store, model):
    may_answer = threading.Event()

    def ask():
        post(model)
        post(model)

    model.script = lambda _: "late" if may_answer.wait(60) else ""
    run = run_step(store, ask, timeout=1)
    assert run.status == "failed" and run.spent.tokens == 0
    may_answer.set()
    eventually(lambda: store.get("r").spent == (2 * USD, 2 * TOKENS, 1, 0, 0))
    assert store.verify().ok and store.cost()["total"]["spent"]["usd"] == 2 * USD
