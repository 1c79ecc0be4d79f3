"""Fetches files of one revision of a repository. Nothing else in trtsmith uses the network."""

import contextlib
import glob
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trtsmith.core.hub_names import HubName
from trtsmith.core.progress import logging_at
from trtsmith.errors import InputError, TrtsmithError, UnavailableError
from trtsmith.hub.folders import INDEXES, Choice, Folder, files_in

log = logging.getLogger(__name__)


class Repository:
    """The files lie in the hub client's own cache, where its other users find them too."""

    def __init__(self, name: HubName) -> None:
        """Settle the revision, and fetch the few files that tell what kind of model it is."""
        self._asked, self._client = name, _client()
        self._answered = True
        inner = [f"{glob.escape(name.path)}/{index}" for index in INDEXES] if name.path else []
        self.folder = self._snapshot(name.revision, [*INDEXES, "*/config.json", *inner])
        self.name = name._replace(revision=self.folder.name)
        try:
            about = self._client.model_info(name.repository, revision=self.name.revision)
            self.files = [each.rfilename for each in about.siblings]
        except Exception as error:  # Its classes vary with the client's version.
            log.debug("The repository cannot be listed: %s", error)
            self.files, self._answered = files_in(self.folder), False

    def fetch_model(self, with_code: bool) -> Choice:
        """Fetch just the files of the model that the name means."""
        folder = Folder(self.name.repository, self.folder, self.files, with_code)
        try:
            choice = folder.choose(self.name.path)
        except InputError as error:
            if self._answered:
                raise
            raise UnavailableError(
                f"The cache holds only a part of {self._asked}, and the hub cannot be reached. "
                "Check the network, or give a saved folder."
            ) from error
        self._fetch(choice.files)
        if self._answered:
            return choice
        note = f"The hub did not answer, so the cached copy of {self.name} is used."
        log.warning("%s", note)
        return choice._replace(notes=(note, *choice.notes))

    def _fetch(self, files: Sequence[str]) -> None:
        if absent := [file for file in files if not (self.folder / file).is_file()]:
            log.info("Downloading %s", self._asked)
            self._snapshot(self.name.revision, list(map(glob.escape, absent)))
        if absent := [file for file in absent if not (self.folder / file).is_file()]:
            raise UnavailableError(f"'{absent[0]}' of {self._asked} did not arrive. Try again.")

    def _snapshot(self, revision: str | None, patterns: list[str]) -> Path:
        with self._explained(), self._quiet():
            return Path(
                self._client.snapshot_download(
                    self._asked.repository, revision=revision, allow_patterns=patterns
                )
            )

    @contextlib.contextmanager
    def _quiet(self) -> Iterator[None]:
        """Hide the client's progress bars, which would tear ours."""
        bars = self._client.utils
        with contextlib.ExitStack() as stack:
            stack.enter_context(logging_at(logging.ERROR, "huggingface_hub"))
            if not bars.are_progress_bars_disabled():
                bars.disable_progress_bars()
                stack.callback(bars.enable_progress_bars)
            yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._explanation(error) from error

    def _explanation(self, error: BaseException) -> TrtsmithError:
        errors, (repository, revision, _) = self._client.errors, self._asked
        causes = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)

        def is_a(*kinds: type) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        if is_a(errors.GatedRepoError):
            return InputError(
                f"{repository} is gated. Accept its terms on its page of the hub, and then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if is_a(errors.RevisionNotFoundError):
            return InputError(
                f"{repository} has no revision {revision!r}. Give a branch, a tag or a commit."
            )
        statuses = {getattr(getattr(c, "response", None), "status_code", 0) for c in causes}
        if is_a(errors.RepositoryNotFoundError, errors.HFValidationError) or statuses & {403, 404}:
            return InputError(
                f"The hub has no model {self._asked} that you may read. Check the name. If the "
                "model is private, run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, OSError) and error.filename:
            return UnavailableError(
                f"{repository} cannot be stored in '{error.filename}': {error.strerror}. Free "
                "some space, or set HF_HOME to another folder."
            )
        why = "HF_HUB_OFFLINE is set" if is_a(errors.OfflineModeIsEnabled) else causes[-1]
        return UnavailableError(
            f"{repository} is not in the cache, and the hub cannot be reached "
            f"({' '.join(str(why).split())[:200]}). Check the network, or give a saved folder."
        )


def _client() -> Any:
    try:
        import huggingface_hub.errors
        import huggingface_hub.utils
    except ImportError as error:
        raise UnavailableError(
            "A name that starts with hf:// needs the hub's client. Install trtsmith's extra `hub`, "
            "or run `pip install huggingface-hub transformers`."
        ) from error
    return huggingface_hub
