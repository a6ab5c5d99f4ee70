"""What the server refuses, and that it goes on afterwards."""

import contextlib
import json
import socket

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from servers import ENDLESS, QUESTION, serving, serving_process

from zerodrift import toy
from zerodrift.serving import guards, protocol

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DEEP_CALL = {"function": {"name": "add", "arguments": "[" * 500 + "]" * 500}}


@pytest.fixture(scope="module")
def server(agent):
    with serving(agent) as client:
        yield client


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"guided_regex": "a+"}, "guided_regex is not supported"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"n": 129}, "n: Input should be less than or equal to 128"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": 1e-30}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (
            {"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 999},
            "1,048,576 log-probs",
        ),
        ({"max_tokens": 4096}, "max_model_len sets to 4096"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
        ({"stop": [""]}, "stop.0"),
        ({"stop_token_ids": [9999]}, "stop_token_ids holds the token 9999"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [DEEP_CALL]}]}, "nested more than 64"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "images"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "passes max_model_len"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable of a chat template"),
    ],
)
def test_a_parameter_is_refused_by_name(server, changes, named):
    status, reply = server.ask(CHAT, {"messages": QUESTION} | changes)
    assert status == 400 and named in reply["error"]["message"]
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_what_asks_for_nothing_changes_nothing(server):
    idle = {"frequency_penalty": 0, "logit_bias": {}, "user": "u", "top_k": -1, "audio": None}
    plain, padded = (server.post(CHAT, messages=QUESTION, seed=1, **more) for more in ({}, idle))
    assert plain["choices"] == padded["choices"]


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"{", {}, 400),
        (b"[]", {}, 400),
        (b"\xff\xfe", {}, 400),
        (rb'{"prompt": "\ud800"}', {}, 400),
        (b'{"prompt": "a", "temperature": NaN}', {}, 400),
        (b'{"prompt": "a", "user": ' + b"[" * 70 + b"]" * 70 + b"}", {}, 400),
        (b"[" * 100_000, {}, 400),
        (b"", {"Content-Length": str(guards.MOST_BODY_BYTES + 1)}, 413),
        ({"prompt": [99999]}, {}, 400),
        ({"prompt": ""}, {}, 400),
        ({"prompt": ["a"] * 65, "n": 2}, {}, 400),
        ({"prompt": "a"}, {"Host": "rebound.example"}, 403),
        ({"prompt": "a"}, {"Host": "127.0.0.1.example"}, 403),
        ({"prompt": "a"}, {"Origin": "http://page.example"}, 403),
        ({"prompt": "a"}, {"Host": "localhost:1"}, 200),
        (None, {}, 405),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_request_gets_its_status(server, body, headers, status):
    found, reply = server.ask(COMPLETIONS, body, headers)
    assert found == status and ("error" in reply) == (status != 200)


def test_a_body_is_bounded_when_it_is_chunked_slow_or_one_of_many(server, monkeypatch):
    monkeypatch.setattr(guards, "MOST_BODY_BYTES", 100)
    assert server.ask(COMPLETIONS, iter([b" " * 60] * 2))[0] == 413
    monkeypatch.setattr(guards, "MOST_HELD_BYTES", 50)
    assert server.ask(COMPLETIONS, b" " * 60)[0] == 429
    monkeypatch.setattr(guards, "BODY_SECONDS", 0.01)
    assert server.ask(COMPLETIONS, b"{", {"Content-Length": "9"})[0] == 408


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_at_once_and_clients_that_leave_free_it(server, monkeypatch, streams):
    monkeypatch.setattr(guards, "MOST_REQUESTS", 3)
    with contextlib.ExitStack() as connections:
        for _ in range(3):
            connection = server.send(COMPLETIONS, ENDLESS | {"stream": streams})
            connections.callback(connection.close)
        server.await_choices(3 * ENDLESS["n"])
        status, reply = server.ask(COMPLETIONS, {"prompt": "a"})
        assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
    server.await_choices(0)
    server.post(COMPLETIONS, prompt="a")


def test_a_client_that_stops_reading_is_let_go(agent, monkeypatch):
    monkeypatch.setattr("zerodrift.serving.server.STALL_SECONDS", 1)
    with serving(agent) as client:
        asked = ENDLESS | {"stream": True, "logprobs": 1}
        with contextlib.closing(client.send(COMPLETIONS, asked)) as stalled:
            stalled.getresponse()
            client.await_choices(0)


def test_a_context_that_does_not_fit_is_halved_unless_it_was_chosen(tmp_path):
    model = toy.write_model(tmp_path, max_position_embeddings=1 << 24)
    with serving_process(model=model, max_memory="1GiB") as (_, ready):
        assert ready["max_model_len"] in (1 << 18, 1 << 19)


def test_only_health_needs_no_key(model):
    with serving(model, key="hush") as client:
        assert client.ask("/health")[0] == 200
        for header in ("", "hush", "Basic hush", "Bearer hus", "Bearer hushh", "Bearer \xe9"):
            for path in ("/v1/models", "/openapi.json"):
                assert client.ask(path, headers={"Authorization": header})[0] == 401
        assert client.ask("/v1/models", headers={"Authorization": "Bearer hush"})[0] == 200


def test_the_command_refuses_an_open_host_a_taken_port_and_too_little_memory(cli, model):
    assert "needs --api_key" in cli("serve", model=model, host="0.0.0.0").refusal()
    assert "api_key is empty" in cli("serve", model=model, api_key="").refusal()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli("serve", model=model, port=taken.getsockname()[1]).refusal()
    failed = cli("serve", model=model, port=0, max_model_len=1 << 24, max_memory="4GiB")
    assert failed.status == 2 and "a lower max_model_len" in failed.err


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "function", "name", "text"]), inner)
    ),
    max_leaves=4,
)


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
def test_no_value_of_any_field_gives_a_server_error(server, data):
    path, kind, body = data.draw(
        st.sampled_from(
            [
                (CHAT, protocol.ChatRequest, {"messages": QUESTION, "max_tokens": 2}),
                (COMPLETIONS, protocol.CompletionRequest, {"prompt": "a"}),
                ("/tokenize", protocol.TokenizeRequest, {"messages": QUESTION}),
                ("/inference/v1/generate", protocol.GenerateRequest, {"token_ids": [1]}),
            ]
        )
    )
    names = st.sampled_from(sorted(kind.model_fields.keys() - {"stream"}))
    changes = data.draw(st.dictionaries(names, _VALUES, min_size=1, max_size=2))
    assert server.ask(path, json.dumps(body | changes))[0] in (200, 400, 404)
