"""The server's replies."""

import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harnesses import TOOLS
from runs import digest
from servers import ENDLESS, QUESTION, Client, serving, serving_process
from tool_templates import write_tokenizer

from zerodrift import InputError, _engine, toy

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def bytes_model(tmp_path_factory):
    """It writes random bytes, so its tokens split characters all the time."""
    folder = tmp_path_factory.mktemp("bytes")
    toy.write_model(folder, vocab_size=320, hidden_size=32, eos_token_id=None)
    return write_tokenizer(folder)


@pytest.fixture(scope="module")
def server(bytes_model):
    with serving(bytes_model) as client:
        yield client


@pytest.fixture(scope="module")
def caller(agent):
    with serving(agent) as client:
        yield client


def values(logprobs):
    return [entry["logprob"] for entry in logprobs["content"]]


def test_every_route_gives_what_generate_does_for_that_seed(server, bytes_model, cli):
    sampling = {"seed": 5, "temperature": 0.7, "top_k": 40, "top_p": 0.9}
    expected = cli(
        "generate",
        model=bytes_model,
        prompt="Reach 5.",
        system_prompt="",
        num_generations=3,
        max_completion_length=20,
        **sampling,
    ).records()
    prompt, sampling = expected[0]["prompt_ids"], sampling | {"n": 3, "max_tokens": 20}
    chat = server.post(CHAT, messages=QUESTION, logprobs=True, **sampling, **IDS)
    plain = server.post(COMPLETIONS, prompt=prompt, logprobs=0, **sampling, **IDS)
    tokens = server.post(GENERATE, token_ids=prompt, sampling_params=sampling | {"logprobs": 1})
    assert server.post("/tokenize", messages=QUESTION)["tokens"] == prompt
    for reply in (chat, plain, tokens):
        assert (reply["prompt_token_ids"], reply["policy_version"]) == (prompt, 0)
        assert [c["token_ids"] for c in reply["choices"]] == [e["completion_ids"] for e in expected]
        assert reply["usage"]["completion_tokens"] == sum(len(e["logprobs"]) for e in expected)
    for index, one in enumerate(expected):
        in_chat, in_plain, in_tokens = (r["choices"][index] for r in (chat, plain, tokens))
        assert in_chat["message"]["content"] == in_plain["text"] == one["completion"]
        assert values(in_chat["logprobs"]) == values(in_tokens["logprobs"]) == one["logprobs"]
        assert in_plain["logprobs"]["token_logprobs"] == one["logprobs"]
        assert all(entry["top_logprobs"] == [] for entry in in_chat["logprobs"]["content"])
        names = [entry["token"] for entry in in_tokens["logprobs"]["content"]]
        assert names == [f"token_id:{token}" for token in one["completion_ids"]]


def test_a_request_without_a_seed_gets_a_new_one_that_repeats_it(server):
    first, second = (server.post(COMPLETIONS, prompt=["a", "b"], n=2) for _ in range(2))
    assert first["choices"] != second["choices"] and len(first["choices"]) == 4
    again = server.post(COMPLETIONS, prompt=["a", "b"], n=2, seed=first["seed"])
    assert again["choices"] == first["choices"]


def test_greedy_replies_and_alternatives_have_the_models_own_log_probs(server):
    asked = {"messages": QUESTION, "max_tokens": 1, "logprobs": True, "top_logprobs": 4, **IDS}
    asked["return_tokens_as_token_ids"] = True
    reply = server.post(CHAT, temperature=0, **asked)
    (entry,) = reply["choices"][0]["logprobs"]["content"]
    pairs = [(reply["prompt_token_ids"], [t]) for t in range(server.model.tokenizer.size)]
    scores = [one for (one,) in server.policy.score(pairs, server.model.options)]
    best = sorted(((f"token_id:{t}", s) for t, s in enumerate(scores)), key=lambda p: -p[1])[:4]
    assert [(one["token"], one["logprob"]) for one in entry["top_logprobs"]] == best
    assert (entry["token"], entry["logprob"]) == best[0]
    (entry,) = server.post(CHAT, top_k=2, **asked)["choices"][0]["logprobs"]["content"]
    assert [one["token"] for one in entry["top_logprobs"]] == [name for name, _ in best[:2]]


@pytest.mark.parametrize("seed", range(12))
def test_a_stream_splits_no_character_and_leaks_no_stop_string(server, seed):
    asked = {"prompt": "a", "seed": seed, "max_tokens": 200, "ignore_eos": True, **IDS}
    (free,) = server.post(COMPLETIONS, **asked)["choices"]
    assert free["text"] == server.model.tokenizer.decode([free["token_ids"]])[0]
    pairs = [free["text"][i : i + 2] for i in range(20, len(free["text"]) - 1)]
    stop = random.Random(seed).choice([pair for pair in pairs if "\ufffd" not in pair])
    keeps = seed % 3 == 0
    asked |= {"stop": [stop, "never to be written"], "include_stop_str_in_output": keeps}
    whole = server.post(COMPLETIONS, **asked)
    *chunks, last = server.stream(COMPLETIONS, stream_options={"include_usage": True}, **asked)
    (choice,), parts = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    assert choice["text"] == free["text"].partition(stop)[0] + stop * keeps
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    assert last["usage"] == whole["usage"]
    assert {chunk["policy_version"] for chunk in chunks} == {0}


def test_a_stop_token_ends_a_reply_even_under_ignore_eos(server):
    asked = {"prompt": "a", "seed": 1, "ignore_eos": True, **IDS}
    ids = server.post(COMPLETIONS, **asked)["choices"][0]["token_ids"]
    (choice,) = server.post(COMPLETIONS, stop_token_ids=[ids[3]], **asked)["choices"]
    assert (choice["token_ids"], choice["stop_reason"]) == (ids[:4], ids[3])
    assert choice["text"] == server.model.tokenizer.decode([ids[:3]])[0]


def test_the_openai_client_gets_one_tool_call_streamed_or_not(caller):
    chat, seen = caller.openai.chat.completions, set()
    for seed in range(6):
        asked = {"model": "tiny", "messages": QUESTION, "tools": TOOLS, "seed": seed}
        whole = chat.create(**asked, extra_body=IDS)
        (choice,) = whole.choices
        chunks = list(chat.create(**asked, extra_body=IDS, stream=True))
        assert [t for chunk in chunks for t in chunk.choices[0].token_ids] == choice.token_ids
        assert len(choice.token_ids) == whole.usage.completion_tokens
        assert chunks[0].prompt_token_ids == whole.prompt_token_ids
        with chat.stream(**asked) as stream:
            (streamed,) = stream.get_final_completion().choices
        calls = [
            [(c.id, c.function.name, json.loads(c.function.arguments)) for c in m.tool_calls or ()]
            for m in (choice.message, streamed.message)
        ]
        assert calls[0] == calls[1] and streamed.finish_reason == choice.finish_reason
        assert (streamed.message.content or None) == choice.message.content
        assert (choice.finish_reason == "tool_calls") == bool(calls[0])
        seen.add(choice.finish_reason)
        unparsed = chat.create(**asked, tool_choice="none").choices[0].message
        assert ("<tool_call>" in unparsed.content) == bool(calls[0]) and not unparsed.tool_calls
    assert seen == {"stop", "tool_calls"}
    assert [(m.id, m.max_model_len) for m in caller.openai.models.list()] == [("tiny", 4096)]
    with pytest.raises(openai.NotFoundError, match="'tiny' is"):
        chat.create(model="other", messages=QUESTION)


def test_a_call_in_the_history_is_shown_though_the_template_drops_it(tmp_path, server):
    template = (
        "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
        "<|end_of_text|>{% endfor %}<|start_of_role|>assistant<|end_of_role|>"
    )
    write_tokenizer(toy.write_model(tmp_path, vocab_size=320), "granite3", template)
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"n": 1}'}}
    messages = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}]
    written = '{"name": "add", "arguments": {"n": 1}}'
    with serving(tmp_path) as granite:
        for client, text in (
            (granite, f"<|tool_call|>[{written}]"),
            (server, f"<tool_call>{written}"),
        ):
            ids = client.post("/tokenize", messages=messages)["tokens"]
            assert text in client.model.tokenizer.decode([ids], skip_special_tokens=False)[0]


def nudge(weights):
    weights["model.norm.weight"] *= 1.05


def test_64_requests_at_once_each_equal_that_request_alone_and_score(bytes_model):
    def request(seed):
        rng = random.Random(seed)
        sampling = {"seed": seed, "n": rng.randint(1, 2), "max_tokens": rng.randint(1, 40), **IDS}
        sampling |= {"temperature": rng.choice([0.6, 1.0]), "top_p": rng.choice([0.8, 1.0])}
        if seed % 2:
            return COMPLETIONS, sampling | {"prompt": "ab" * rng.randint(1, 90), "logprobs": 2}
        return CHAT, sampling | {"messages": QUESTION, "logprobs": True, "stop": "e"}

    def send(client, seed):
        path, body = request(seed)
        return client.post(path, **body)

    with serving(bytes_model, max_running_sequences=8) as busy, ThreadPoolExecutor(64) as pool:
        sent = [pool.submit(send, busy, seed) for seed in range(64)]
        for future in sent[::8]:
            future.result()
            busy.policy.apply_weight_update(busy.policy.version + 1, nudge)
        replies = sorted(enumerate(f.result() for f in sent), key=lambda r: r[1]["policy_version"])
    assert replies[0][1]["policy_version"] < replies[-1][1]["policy_version"]
    with serving(bytes_model) as idle:
        for seed, reply in replies:
            while idle.policy.version < reply["policy_version"]:
                idle.policy.apply_weight_update(idle.policy.version + 1, nudge)
            assert send(idle, seed)["choices"] == reply["choices"]
            options = {name: request(seed)[1][name] for name in ("temperature", "top_p")}
            for choice in reply["choices"]:
                given = choice["logprobs"].get("token_logprobs") or values(choice["logprobs"])
                pair = reply["prompt_token_ids"], choice["token_ids"]
                assert idle.policy.score([pair], idle.model.options | options) == [given]


@pytest.mark.parametrize("options", [{}, {"rollout_ahead": 1, "lora_r": 2, "max_memory": "2GiB"}])
def test_a_run_under_load_keeps_its_digest_and_serves_each_version(make_trainer, options):
    done, threads, seen = threading.Event(), [], []
    asked = {"prompt": "12=", "seed": 3, "max_tokens": 20, "logprobs": 0}

    def load(client):
        while not done.is_set():
            client.post(COMPLETIONS, prompt="1", n=2, max_tokens=30)

    class Watch:
        def on_train_begin(self, *_, **__):
            self.client = Client(trainer.base_url)
            threads.extend(threading.Thread(target=load, args=[self.client]) for _ in range(64))
            for thread in threads:
                thread.start()

        def on_step_end(self, args, state, *_, **__):
            reply = self.client.post(COMPLETIONS, **asked)
            (own,) = trainer.generate("12=", seed=3, max_tokens=20)
            assert reply["choices"][0]["logprobs"]["token_logprobs"] == own["logprobs"]
            seen.append((reply["policy_version"], own["policy_version"]))

        def on_train_end(self, *_, **__):
            done.set()
            for thread in threads:
                thread.join()

    trainer = make_trainer("served", serve_port=0, callbacks=[Watch()], **options)
    try:
        assert digest(trainer) == digest(make_trainer("quiet", **options))
    finally:
        done.set()
    assert seen == [(step, step) for step in range(1, 5)] and trainer.base_url is None


def test_trainer_generate_takes_each_kind_of_prompt_and_refuses_unknown_options(make_trainer):
    trainer = make_trainer()
    text, chat = trainer.generate(["12=", [{"role": "user", "content": "hi"}]], max_new_tokens=4)
    assert trainer.generate([text["prompt_ids"]], max_tokens=4) == [text]
    assert trainer.generate(text["prompt_ids"], max_tokens=4) == [text]
    assert trainer.generate(iter(["12="]), max_tokens=4) == [text]
    assert len(chat["prompt_ids"]) == len("[user]hi[assistant]")
    assert len(trainer.generate("12=", n=3)) == 3
    (stopped,) = trainer.generate("12=", max_tokens=4, stop=text["completion"][0])
    assert stopped["completion_ids"] == text["completion_ids"][:1]
    with pytest.raises(InputError, match="takes no repetition_penalty"):
        trainer.generate("12=", repetition_penalty=2)


def test_a_model_without_a_tokenizer_serves_ids(tmp_path, model):
    _engine.create_model(str(tmp_path), json.loads((model / "config.json").read_text()), 0)
    with serving(tmp_path) as client:
        reply = client.post(COMPLETIONS, prompt=[1, 2], ignore_eos=True, **IDS)
        assert len(reply["choices"][0]["token_ids"]) == 16
        status, refused = client.ask(COMPLETIONS, {"prompt": "a"})
        assert status == 400 and "no tokenizer.json" in refused["error"]["message"]


def test_the_command_serves_an_adapter_under_a_key_and_drains_on_sigterm(make_trainer, tmp_path):
    trainer = make_trainer(lora_r=2, learning_rate=0.1)
    trainer.train()
    (expected,) = trainer.generate("12=", seed=1, max_tokens=1000, ignore_eos=True)
    with serving_process(model=tmp_path / "run/final", api_key="hush") as (process, ready):
        client = Client(ready["base_url"], "hush")
        assert ready["base_url"].startswith("http://127.0.0.1:")
        assert client.ask(COMPLETIONS, ENDLESS)[0] == 401
        stream = client.openai.completions.create(
            model=ready["model"],
            prompt="12=",
            seed=1,
            max_tokens=1000,
            n=4,
            logprobs=0,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        chunks = [next(stream)]
        process.send_signal(signal.SIGTERM)
        first = [c.choices[0] for c in (*chunks, *stream) if c.choices[0].index == 0]
        assert [part.logprobs.token_logprobs[0] for part in first] == expected["logprobs"]
        out, err = process.communicate(timeout=60)
    assert process.returncode == 0 and "hush" not in out + err + json.dumps(ready)
