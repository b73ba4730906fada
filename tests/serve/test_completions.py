"""A generator, through OpenAI's own client."""

import openai
import pytest

import offramp
from offramp.runtime.bundle.schema import Prompt
from offramp.runtime.stand_ins import users_text
from tests import FORMATS, tiny

CHAT, TEXTS = FORMATS / "5-chat/bundle", tiny.texts(3, seed=2)
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions
ASKED = {"model": "bundle", "messages": [{"role": "user", "content": TEXTS[0]}]}


@pytest.fixture
def client(start):
    return openai.OpenAI(base_url=f"{start(CHAT).base_url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def wanted():
    return offramp.load(CHAT).generate(TEXTS)


def reason(result):
    return "length" if result.unfinished else "stop"


def test_a_chat_whole_and_as_a_stream(client, wanted):
    found = client.chat.completions.create(**ASKED, temperature=0, top_p=0.9, seed=1, user="me")
    openai.types.chat.ChatCompletion.model_validate(found.model_dump())
    (choice,) = found.choices
    assert (choice.message.content, choice.finish_reason) == (wanted[0].text, reason(wanted[0]))
    assert found.usage.completion_tokens == len(wanted[0].token_ids)
    assert found.usage.prompt_tokens > len(TEXTS[0].split())
    with client.chat.completions.stream(**ASKED, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        joined = stream.current_completion_snapshot
    assert (joined.choices[0].message.role, joined.usage) == ("assistant", found.usage)
    assert joined.choices[0].message.content == wanted[0].text
    assert joined.choices[0].finish_reason == reason(wanted[0])
    parts = [{"role": "user", "content": [{"type": "text", "text": TEXTS[0]}]}]
    assert client.chat.completions.create(model="bundle", messages=parts).choices == found.choices


@pytest.mark.filterwarnings("ignore::offramp.OfframpWarning")
def test_prompts_whole_and_as_a_stream_and_what_is_not_covered_is_said(client, wanted):
    found = client.completions.create(model="bundle", prompt=TEXTS)
    openai.types.Completion.model_validate(found.model_dump())
    assert [(x.index, x.text) for x in found.choices] == [*enumerate(x.text for x in wanted)]
    assert found.usage.completion_tokens == sum(len(each.token_ids) for each in wanted)
    chunks = list(client.completions.create(model="bundle", prompt=TEXTS[1], stream=True))
    assert "".join(each.choices[0].text for each in chunks) == wanted[1].text
    short = client.completions.create(model="bundle", prompt="kan " * 5000, max_tokens=1)
    assert short.usage.completion_tokens == 1
    assert "1 of the texts were cut" in short.warning
    assert "not 1" in short.warning


def test_what_is_not_certified_is_refused_by_name(client):
    user, tool = ASKED["messages"][0], {"type": "function", "function": {"name": "f"}}
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for options, cause in (
        ({"temperature": 0.7}, "`temperature`"),
        ({"top_p": 0.9}, "`top_p`"),
        ({"n": 2}, "`n`"),
        ({"stop": ["kan"]}, "`stop`"),
        ({"tools": [tool]}, "`tools`"),
        ({"logprobs": True}, "`logprobs`"),
        ({"response_format": {"type": "json_object"}}, "`response_format`"),
        ({"extra_body": {"min_p": 0.1}}, "`min_p`"),
        ({"max_completion_tokens": 10_000}, "max_tokens is 10,000; the limit"),
        ({"messages": [user, {"role": "assistant", "content": "a"}, user]}, "longer conversation"),
        ({"messages": []}, "one user message"),
        ({"messages": ["kan"]}, "must be objects"),
        ({"messages": [{"role": "system", "content": "kan"}, user]}, "--system"),
        ({"messages": [{"role": "system"}, user]}, "--system"),
        ({"messages": [image]}, "only text"),
        ({"messages": [{"role": "user", "content": 5}]}, "expected a string"),
    ):
        with pytest.raises(openai.BadRequestError) as raised:
            client.chat.completions.create(**ASKED | options)
        assert cause in raised.value.body["message"]
    with pytest.raises(openai.BadRequestError, match="token ids"):
        client.completions.create(model="bundle", prompt=[5, 6])
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="another", prompt="kan")


def test_the_bundles_own_system_message_may_be_sent_or_left_out():
    messages, prompt = (
        [{"role": "system", "content": "lon"}, *ASKED["messages"]],
        Prompt(system="lon"),
    )
    assert users_text(messages, prompt) == users_text(messages[1:], prompt) == TEXTS[0]
