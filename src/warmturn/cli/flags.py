"""Finds a command's flag by any of its spellings, and rewrites a command line to use its own."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from warmturn.cli import spellings
from warmturn.cli.spellings import Alias

HELP_FLAGS = ["-h", "--help"]
# The commands that run an engine. They share their variables, and the top of a config file.
SERVERS = ("serve", "worker", "fleet")
_FLAG = re.compile(r"-+[^\d.-]")  # so neither `-` nor a negative number


class Flags:
    """The flags of one command. A *parameter* is Typer's object for a flag or an argument."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self.command: str = context.info_name
        self.parameters = _parameters_of(context.command)
        takes_aliases = self.command in (*SERVERS, "simulate")
        self.aliases = {
            spelling: alias
            for spelling, alias in spellings.ALIASES.items()
            if takes_aliases and alias.flag in self.parameters
        }
        self.typed: dict[str, str] = {}  # how `rewrite` found each parameter spelt, by its name

    def find(self, spelling: str) -> Alias | None:
        """Return the command's own flag for this spelling, if it has one."""
        return Alias(spelling) if spelling in self.parameters else self.aliases.get(spelling)

    def servers_with(self, spelling: str) -> list[str]:
        """Return the names of the commands that run an engine and have this flag."""
        flag = spellings.ALIASES.get(spelling, Alias(spelling)).flag
        commands = self._context.find_root().command.commands
        return [name for name in SERVERS if flag in _parameters_of(commands[name])]

    def nearest(self, spelling: str, cutoff: float = 0.6) -> str | None:
        """Return the flag, without its dashes, that a misspelt one most likely stands for."""
        known = {}
        for name in (*self.parameters, *self.aliases):
            if name.startswith("--") and (alias := self.find(name)):
                known[name.lstrip("-")] = alias.flag.lstrip("-")
        matches = get_close_matches(spelling.lstrip("-").lower(), known, n=1, cutoff=cutoff)
        return known[matches[0]] if matches else None

    def advice(self, spelling: str) -> str | None:
        """Return what to do about a flag that the command lacks, if it is a known one."""
        if self.command not in SERVERS:
            return None
        if spelling in spellings.ADVICE:
            return spellings.ADVICE[spelling]
        if owners := self.servers_with(spelling):
            return f"leave it out, since it is for `warmturn {owners[0]}`"
        if spelling in spellings.TRUE_OF_ENGINE | spellings.TRUE_OF_SERVER:
            return "leave it out"
        return None

    def rewrite(self, words: list[str]) -> list[str]:
        """Return a command line in the command's own spellings, or fail with a usage error.

        Typer cannot be left to do this: it would read `-tp 2` as `-t p 2`.
        """
        flags: list[str] = []
        arguments: list[str] = []
        problems: list[str] = []
        rest = deque(words)
        while rest:
            word = rest.popleft()
            if word in HELP_FLAGS:
                return [word]  # alone, or the help would show a config file's keys as defaults
            if word == "--":
                arguments += rest
                break
            if not _FLAG.match(word):
                arguments.append(word)
                continue
            typed, equals, value = word.partition("=")
            spelling = typed.replace("_", "-")
            if equals:
                rest.appendleft(value)
            alias = self.find(spelling)
            if alias is None:
                if not self._is_already_so(spelling, rest, bool(equals)):
                    problems.append(self._explain_unknown(spelling))
                continue
            parameter = self.parameters[alias.flag]
            self.typed[parameter.name] = spelling
            if is_switch(parameter):
                flags.append(alias.flag)
                if equals:
                    problems.append(f"{typed} takes no value: give the flag alone, or leave it out")
            elif not rest or (not equals and self.find(rest[0])):
                problems.append(f"{typed} needs a value after it")
            elif parameter.param_type_name == "argument":
                arguments.append(rest.popleft())
            else:
                flags.append(f"{flag_of(parameter)}={alias.convert(rest.popleft())}")
        if not problems:
            problems += self._surplus(arguments, flags)
        if problems:
            self._context.fail("\n".join(problems))
        return [*flags, "--", *arguments]

    def _is_already_so(self, spelling: str, rest: deque[str], has_value: bool) -> bool:
        """Return whether a flag asks for what happens anyway. If so, take its value from `rest`."""
        accepted: Mapping[str, tuple[str, ...]] = {}
        if self.command == "serve":
            accepted = spellings.TRUE_OF_ENGINE | spellings.TRUE_OF_SERVER
        elif self.command in SERVERS:
            accepted = spellings.TRUE_OF_ENGINE
        if spelling not in accepted:
            return False
        if not accepted[spelling]:
            return not has_value
        return bool(rest) and rest.popleft() in accepted[spelling]

    def _explain_unknown(self, spelling: str) -> str:
        if advice := self.advice(spelling):
            return f"{spelling} is not supported: {advice}"
        nearest = self.nearest(spelling)
        return f"No such flag: {spelling}" + (f". Did you mean --{nearest}?" if nearest else "")

    def _surplus(self, arguments: list[str], flags: list[str]) -> Iterator[str]:
        """Yield a complaint if a command that takes one model was given more."""
        if self.command in SERVERS and len(arguments) > 1:
            # vLLM takes several keys after one --api-key, so the words may be secret.
            has_keys = any(flag.startswith("--api-key=") for flag in flags)
            words = f"{len(arguments)} words" if has_keys else ", ".join(map(repr, arguments))
            yield (
                f"Give one MODEL, not {words}. A flag takes one value: for several keys, repeat "
                "--api-key"
            )


def is_switch(parameter: Any) -> bool:
    """Return whether a parameter is a flag that takes no value."""
    return bool(getattr(parameter, "is_flag", False))


def flag_of(parameter: Any) -> str:
    """Return a parameter's own long flag. The argument MODEL may also be given as `--model`."""
    long_flags = (flag for flag in parameter.opts if flag.startswith("--"))
    return next(long_flags, f"--{parameter.name}")


def _parameters_of(command: Any) -> dict[str, Any]:
    """Return a command's parameters by each of their own flags."""
    parameters: dict[str, Any] = {}
    for parameter in command.params:
        if parameter.param_type_name == "option":
            parameters |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], parameter)
        elif parameter.nargs == 1:
            parameters[flag_of(parameter)] = parameter
    return parameters
