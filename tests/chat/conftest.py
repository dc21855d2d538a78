from functools import cache

import pytest
from marked import Marked
from serving import save_tokenizer

from warmturn.api.messages import History
from warmturn.api.options import validate
from warmturn.chat.prompt.marks import find_marks
from warmturn.chat.prompt.template import Template
from warmturn.chat.tokens.tokenizer import Tokenizer


class Chat:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.template = Template(folder, self.tokenizer)

    def adapt(self, messages, tools=None, **variables):
        body = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
        return self.template.adapt(validate(History, body).conversation())

    def text(self, *args, **variables):
        return self.template.render(self.adapt(*args, **variables))

    def tokens(self, *args, **variables):
        return self.tokenizer.encode(self.text(*args, **variables)).tokens.tolist()

    def marks(self, *args, **variables):
        conversation = self.adapt(*args, **variables)
        encoded = self.tokenizer.encode(self.template.render(conversation))
        return find_marks(self.template, self.tokenizer, conversation, encoded)


@pytest.fixture(scope="session")
def chat_for(tmp_path_factory):
    @cache
    def load(template):
        folder = tmp_path_factory.mktemp("chat")
        save_tokenizer(folder, template)
        return Chat(folder)

    return load


@pytest.fixture(scope="session")
def marked_for(tmp_path_factory):
    return cache(lambda template: Marked(tmp_path_factory.mktemp("marked"), template))
