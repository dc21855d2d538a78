"""Histories whose cause of a miss is known, and what each API says of them."""

import copy
import random
import shutil
import threading
from types import SimpleNamespace

import pytest
from dialects import DIALECTS
from scripted import qwen_reply, scripted
from serving import GREEDY, Writer, live_server, prompt_ids, save_model, shared

AVOIDABLE = {"changed", "evicted", "damaged", "slow_tier"}
SLACK = 12  # characters: an offset is that of the first token that differs


def tool(name, description):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


@pytest.fixture(scope="module", params=["rewrites", "appends"])
def served(request, tmp_path_factory):
    """One template drops old reasoning, and the other never changes what it has written."""
    rewrites = request.param == "rewrites"
    template = "qwen3_5_think" if rewrites else "qwen2_5"
    model = save_model(tmp_path_factory.mktemp("model"), "llama", template)
    with live_server(model.folder, idle_prefill=False) as live:
        yield SimpleNamespace(model=model, live=live, rewrites=rewrites)


class Session:
    """A client that sends each reply's text back as it came."""

    def __init__(self, api, script, write, named, rewrites=True):
        self.api, self.script, self.write, self.rewrites = api, script, write, rewrites
        self.headers = {"x-session-id": f"s{write.random.random()}"} if named else {}
        self.tools = [tool("read_file", write.text(8)), tool("list_files", write.text(8))]
        self.messages = [write.say("system", 25), write.say("user", 30)]
        self.ids = []

    def ask(self):
        text = self.write.text(10)
        self.script.reply = qwen_reply(self.write.text(8), text) if self.rewrites else text
        reply = self.api.ask(self.messages, self.tools, extra_headers=self.headers)
        self.before, self.ids, self.answer = self.ids, self.script.check(), reply.text
        why = reply.why
        assert sum(why["restored"].values()) == reply.cached
        assert reply.cached + sum(why["computed"].values()) == reply.prompt == len(self.ids)
        return why

    def append(self):
        answer = {"role": "assistant", "content": self.answer}
        self.messages = [*self.messages, answer, self.write.say("user", 30)]

    def edit(self, index):
        """Return the offset of the edit."""
        self.messages = copy.deepcopy(self.messages)
        content = self.messages[index]["content"]
        at = content.index(" ", self.write.random.randrange(len(content) - 10))
        self.messages[index]["content"] = f"{content[:at]}, edited{content[at:]}"
        return at

    def check_changed(self, why, **place):
        """The change is at the first token that differs, and costs the rest of the old prompt."""
        parted = shared(self.before, self.ids)
        assert why["changed"] | place | {"token": parted} == why["changed"]
        # Another session may have sent some of the changed tokens before.
        assert why["matched_tokens"] >= parted
        replaced = min(len(self.before), len(self.ids))
        assert why["computed"]["changed"] == replaced - why["matched_tokens"]
        assert AVOIDABLE & why["computed"].keys() == {"changed"}


def append(session):
    session.append()
    why = session.ask()
    assert why["computed"]["new"] >= 30
    if session.rewrites:
        assert why["changed"]["part"] == "template"
        assert 10 <= why["computed"]["changed"] <= 30  # the answer, without its reasoning
    else:
        assert (why["changed"], [*why["computed"]]) == (None, ["new"])


def retry(session):
    why = session.ask()
    assert (why["changed"], why["computed"]) == (None, {"last_token": 1})


def edit(session, truncate=False):
    # Without an id, a changed opening with nothing after it might as well be another session.
    first = 0 if session.headers or not truncate else 2
    index = session.write.random.randrange(first, len(session.messages))
    at = session.edit(index)
    if truncate:
        session.messages = session.messages[: index + 2 - index % 2]
    why = session.ask()
    role = session.messages[index]["role"]
    session.check_changed(why, part="message", message=index, role=role)
    assert 0 <= at - why["changed"]["offset"] <= SLACK


def edit_and_truncate(session):
    edit(session, truncate=True)


def rewind(session):
    session.messages = session.messages[:-2]
    why = session.ask()
    assert why["changed"] is None and not AVOIDABLE & why["computed"].keys()


def drop_the_oldest_turn(session):
    stranger(session)
    del session.messages[1:3]
    session.check_changed(session.ask(), part="message", message=1)


def reorder_tools(session):
    session.tools.reverse()
    session.check_changed(session.ask(), part="tools")


def edit_the_reply(session):
    session.answer = f"{session.answer[:-12]} and more"
    session.append()
    why = session.ask()
    # A template that drops the reasoning has parted from the reply before its text begins.
    place = ("template", None) if session.rewrites else ("message", len(session.messages) - 2)
    assert (why["changed"]["part"], why["changed"]["message"]) == place


def stranger(session):
    """Under the same system prompt, with the same tools or its own."""
    other = Session(session.api, session.script, session.write, session.headers, session.rewrites)
    other.messages[0] = session.messages[0]
    other.messages[1] = session.write.say("user", session.write.random.choice([2, 30]))
    other.tools = session.write.random.choice([other.tools, session.tools])
    why = other.ask()
    assert why["changed"] is None and not AVOIDABLE & why["computed"].keys()


EVENTS = [retry, edit, edit_and_truncate, rewind, drop_the_oldest_turn, reorder_tools]
EVENTS += [edit_the_reply, stranger]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_event_gets_its_cause_place_and_count(dialect, served, write):
    # Each API is tried with a session id on one template, and without on the other.
    named = DIALECTS.index(dialect) % 2 == served.rewrites
    with scripted(served.model) as script:
        session = Session(dialect(served.live), script, write, named, served.rewrites)
        assert [*session.ask()["computed"]][-1] == "new"
        for event in write.random.sample(EVENTS, len(EVENTS)):
            append(session)
            while len(session.messages) < 6:
                append(session)
            event(session)


def chat(live, messages, tools=None, session=None, **more):
    headers = {"x-session-id": session} if session else {}
    body = {"messages": messages, "tools": tools} | more
    reply = live.http.post("/v1/chat/completions", json=body, headers=headers).json()
    return reply["choices"][0]["message"], reply["usage"]["cache_explanation"]


@pytest.mark.parametrize("max_tokens", [1, 7, 30])
def test_a_reply_that_was_cut_short_and_sent_back_is_no_change_of_the_clients(
    max_tokens, served, write
):
    """The model's noise is seldom the tokenizer's own split of its text, either."""
    messages = [write.say("system"), write.say("user")]
    for _ in range(4):
        answer, why = chat(served.live, messages, max_tokens=max_tokens, **GREEDY)
        assert why["changed"] is None or why["changed"]["part"] == "template"
        messages += [answer, write.say("user")]
    assert why["restored"]["device"] > 50


@pytest.mark.parametrize("sent_back", [True, False])
def test_reasoning_that_the_template_would_keep_is_the_clients_to_send_back(
    sent_back, live, script, write
):
    script.reply = qwen_reply(write.text(20), calls=[("read_file", {"path": "a.txt"})])
    messages, tools = [write.say("user")], [tool("read_file", "Read.")]
    answer, _ = chat(live, messages, tools)
    if not sent_back:
        answer = {"role": "assistant", "tool_calls": answer["tool_calls"]}
    result = {**write.say("tool"), "tool_call_id": answer["tool_calls"][0]["id"]}
    _, why = chat(live, [*messages, answer, result], tools)
    assert (why["changed"] or {}).get("message") == (None if sent_back else 1)
    assert why["restored"]["device"] > 20
    script.check()


@pytest.mark.parametrize("names", [("one", "two"), (None, None)])
def test_a_session_with_its_own_tools_is_a_history_of_its_own(names, live, script, write):
    reports, system = [], write.say("system", 100)
    live.service.observers.append(reports.append)
    for name in names:
        tools = [tool(f"{write.text(1)}_{n}", write.text(8)) for n in range(3)]
        _, why = chat(live, [system, write.say("user", 20)], tools, name and name + write.text(3))
    live.service.observers.pop()
    assert why["changed"] is None and "changed" not in why["computed"]
    assert reports[0].history_id != reports[1].history_id


def test_an_edit_of_a_second_system_message_is_traced_to_it(live, script, write):
    messages = [write.say("system", 30), write.say("system", 30), write.say("user", 30)]
    chat(live, messages)
    at = messages[1]["content"].index(" ", 40)
    messages[1] = {"role": "system", "content": messages[1]["content"][:at] + ", edited"}
    _, why = chat(live, messages)
    assert (why["changed"]["message"], why["changed"]["offset"]) == (1, at)


def test_a_session_id_shows_that_a_raw_prompt_was_edited_or_is_another(live):
    def complete(prompt, session):
        body, headers = {"prompt": prompt, "max_tokens": 1}, {"x-session-id": session}
        usage = live.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["cache_explanation"]

    prompt = random.Random(0).choices(range(20, 600), k=300)
    complete(prompt, "raw")
    why = complete([*prompt[:40], *[7] * 20], "raw")
    assert (why["changed"]["token"], why["computed"]["changed"]) == (40, 20)
    assert complete([*prompt[:200], 8, *prompt[201:]], "other")["changed"] is None


def test_several_replies_to_a_cold_prompt_are_one_turn_with_no_hit(model, write):
    messages = [write.say("user", 60)]
    with live_server(model.folder) as live:
        chat(live, messages, n=3, max_tokens=3, **GREEDY)
        page = live.http.get("/page.json").json()
        ledger = live.service.engine.status().result().ledger
    computed = {"new": len(prompt_ids(model, messages))}
    assert [len(session["turns"]) for session in page["sessions"]] == [1]
    assert (page["restored"], page["computed"]) == ({}, computed)
    assert (ledger.restored, ledger.computed) == ({}, computed)


@pytest.mark.parametrize("cause", ["nothing", "evicted", "damaged", "slow_tier"])
@pytest.mark.slow
def test_each_api_says_what_became_of_saved_sessions(cause, model, script, tmp_path):
    write, go = Writer(cause), threading.Event()
    settings = {"disk_cache": 2**30, "cache_dir": tmp_path / "cache", "idle_prefill": False}
    with live_server(model.folder, **settings) as live:
        sessions = [Session(dialect(live), script, write, named=True) for dialect in DIALECTS]
        for session in sessions:
            session.tools, session.messages[0] = sessions[0].tools, sessions[0].messages[0]
            session.ask()
    with live_server(model.folder, **settings) as live:
        for session, dialect in zip(sessions, DIALECTS, strict=True):
            session.api = dialect(live)
        loop = live.service.engine._loop
        cache, disk = loop.cache, loop._runner._runner._executor.tiers[1]
        if cause == "nothing":
            stranger(sessions[0])
        elif cause == "evicted":
            cache._transfers.occupancy.capacity[1] = 0  # as if other sessions had taken the room
            chat(live, [write.say("user")], cache_salt="another")
        elif cause == "damaged":
            shutil.rmtree(tmp_path / "cache")
        else:
            disk.read = lambda record, read=disk.read: go.wait(60) and read(record)
        for session in sessions:
            session.append()
            why = session.ask()
            seen = shared(session.before, session.ids)
            # The sessions' first messages may begin alike, just past a snapshot.
            between = why["computed"].get("no_snapshot", 0)
            assert between <= 4
            assert why["computed"].get(cause, 0) == seen - sum(why["restored"].values()) - between
            assert AVOIDABLE & why["computed"].keys() <= {cause, "changed"}
            assert why["changed"]["part"] == "template"
        go.set()


def test_a_history_that_the_tree_has_forgotten_was_evicted(model, script, write):
    with live_server(model.folder, idle_prefill=False) as live:
        session = Session(DIALECTS[0](live), script, write, named=True)
        session.ask()
        live.service.engine.status().result()  # its thread is idle from here on
        cache = live.service.engine._loop.cache
        cache._tree._ghost_bytes_left = 0
        for point in [point for node in cache._tree for point in node.points]:
            cache._residency.drop(point, 0)
        cache._tree.forget_ghosts()
        session.append()
        why = session.ask()
    assert why["changed"] is None and why["computed"].keys() == {"evicted", "new"}
    assert why["computed"]["evicted"] >= len(session.before)


def test_white_space_that_a_client_changes_inside_a_reply_is_its_change(served, write):
    with scripted(served.model) as script:
        session = Session(DIALECTS[0](served.live), script, write, True, served.rewrites)
        session.ask()
        session.answer = session.answer.replace(" ", "\n")
        session.append()
        why = session.ask()
    assert why["changed"]["part"] == ("template" if served.rewrites else "message")


def test_two_chats_that_open_with_one_greeting_are_two_histories(live, script, write):
    opening = [write.say("system", 60), write.say("assistant")]
    for _ in range(2):
        _, why = chat(live, [*opening, write.say("user", 20)])
    assert why["changed"] is None


def test_an_edit_of_an_old_reply_is_traced_after_a_restart(tmp_path, write):
    model = save_model(tmp_path / "model", "llama", "qwen2_5")
    messages = [write.say(role) for role in ("user", "assistant", "user", "assistant", "user")]
    for content in (messages[1]["content"], "[summary]"):
        messages[1]["content"] = content
        with live_server(model.folder, disk_cache=2**30, cache_dir=tmp_path / "cache") as live:
            _, why = chat(live, messages, max_tokens=1)
    assert (why["changed"]["message"], why["changed"]["offset"]) == (1, 0)
    assert why["restored"]["disk"] == why["changed"]["token"]


def test_two_applications_whose_users_say_the_same_are_two_histories(live, script, write):
    for _ in range(2):
        messages = [write.say("system", 60), {"role": "user", "content": "Hi"}]
        _, why = chat(live, messages, [tool(f"{write.text(1)}_{n}", "Do it.") for n in range(2)])
    assert why["changed"] is None
