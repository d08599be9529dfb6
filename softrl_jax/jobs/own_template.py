"""A stored model with the user's chat template in place of its own."""

from dataclasses import dataclass
from pathlib import Path

from softrl_jax.errors import UserError
from softrl_jax.jobs.base_model import StoredModel
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.runtime.digests import digest
from softrl_jax.training.settings import Compute


def template_in(value: str) -> str:
    """The Jinja text that `value` is, or that the file of that name holds."""
    if not value or _is_jinja(value):
        return value
    try:
        text = Path(value).expanduser().read_text(encoding="utf-8-sig")
    except OSError, ValueError:
        raise UserError(f"model.chat_template is neither Jinja text nor a UTF-8 file: {value!r:.120}") from None
    if not _is_jinja(text) or value.endswith(".json"):
        raise UserError(f"model.chat_template: {value} must hold a Jinja template, and nothing else")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


@dataclass(frozen=True)
class WithTemplate(StoredModel):
    """The template goes into the tokenizer, so the prompts, the token that ends a turn and the export all follow it."""

    template: str

    def open(self) -> Pretrained:
        pretrained = super().open()
        pretrained.tokenizer.chat_template = self.template
        return pretrained

    def inputs(self, pretrained: Pretrained, compute: Compute) -> dict[str, str]:
        """The config has the template too, but the cache of warmed-up models is keyed by these."""
        return super().inputs(pretrained, compute) | {"the chat template": digest(self.template.encode())}
