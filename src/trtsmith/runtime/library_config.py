"""A library's config as plain data. Its real class is never made, as that may load other files."""

from typing import Any


class Config(dict[str, Any]):
    """Read it by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The model's config has no {name!r}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def config_of(stored: dict[str, Any]) -> Config:
    config = Config({k: config_of(v) if isinstance(v, dict) else v for k, v in stored.items()})
    if isinstance(labels := stored.get("id2label"), dict):  # JSON's keys are text.
        config.id2label = {int(k) if k.isdecimal() else k: label for k, label in labels.items()}
    if "model_type" in stored:  # Some versions of transformers' pipelines read it.
        config.setdefault("_commit_hash", None)
    return config
