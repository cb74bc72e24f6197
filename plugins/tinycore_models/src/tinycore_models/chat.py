"""Renders a model's chat template. It is code from the model's author, so it runs in a sandbox."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **keywords: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **keywords)


class ChatTemplate(NamedTuple):
    source: str
    special_tokens: Mapping[str, str]
    """Such as `bos_token`, which templates name."""

    def render(self, prompt: str) -> str:
        """A conversation of one message from the user, up to where the reply begins."""
        from jinja2 import nodes
        from jinja2.ext import Extension, loopcontrols
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        class Generation(Extension):
            """`{% generation %}` marks replies for training, and changes no text."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> nodes.Node:
                next(parser.stream)
                return nodes.Scope(parser.parse_statements(("name:endgeneration",), True))

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=time.strftime)
        try:
            return environment.from_string(self.source).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self.special_tokens,
            )
        except Exception as error:  # a template can raise whatever Python's operators do
            raise ValueError(
                f"the model's chat template failed: {error}; --raw leaves it out"
            ) from None
