"""Fetches files of one revision of a repository. Nothing else in trtsmith uses the network."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from trtsmith.core.progress import logging_at
from trtsmith.errors import InputError, TrtsmithError, UnavailableError
from trtsmith.formats.hub_names import HubName
from trtsmith.frontends.hub.folders import INDEXES, Choice, Folder, files_in

log = logging.getLogger(__name__)


class Repository:
    """The files lie in the hub client's own cache, where its other users find them too."""

    def __init__(self, name: HubName) -> None:
        """Settle the revision, and fetch the few files that tell what kind of model it is."""
        self._asked, self._client, self.notes = name, _client(), tuple[str, ...]()
        try:
            with self._explained(), self._quiet():
                about = self._client.model_info(
                    name.repository, revision=name.revision, timeout=self._seconds
                )
        except TrtsmithError as failure:
            self.folder = self._cached_copy(failure)
            self.name, self.files = name._replace(revision=self.folder.name), files_in(self.folder)
            self.notes = (f"The hub did not answer, so the cached copy of {self.name} is used.",)
            log.warning("%s", self.notes[0])
            return
        self.name = name._replace(revision=about.sha)
        self.files = [each.rfilename for each in about.siblings]
        indexes = {*INDEXES, *(f"{name.path}/{index}" for index in INDEXES)}
        first = [f for f in self.files if f in indexes or f.endswith("/config.json")]
        # Asking by the branch's name lets the cache remember where it led, for a silent hub.
        self._download(some := (first or self.files or ["README.md"])[0], name.revision)
        self.folder = self._download(some, about.sha).parents[some.count("/")]
        self._fetch(first)

    @property
    def _seconds(self) -> float:
        """The client's own time-out for a file's details. It has none for a repository's."""
        return self._client.constants.HF_HUB_ETAG_TIMEOUT

    def _cached_copy(self, failure: TrtsmithError) -> Path:
        repository, revision, _ = self._asked
        with contextlib.suppress(OSError, ValueError), self._quiet():
            return Path(
                self._client.snapshot_download(
                    repository, revision=revision, local_files_only=True, allow_patterns=[]
                )
            )
        raise failure

    def fetch_model(self, with_code: bool) -> Choice:
        """Fetch just the files of the model that the name means."""
        folder = Folder(self.name.repository, self.folder, self.files, with_code)
        try:
            choice = folder.choose(self.name.path)
        except InputError as error:
            if not self.notes:
                raise
            raise UnavailableError(
                f"The cache holds only a part of {self._asked}, and the hub cannot be reached. "
                "Check the network, or give a saved folder."
            ) from error
        self._fetch(choice.files)
        if choice.library is None:
            self._fetch(self._companions(choice.path))
        return choice._replace(notes=(*self.notes, *choice.notes))

    def _companions(self, path: str) -> list[str]:
        """List the files that belong to a single one, such as a graph's external weights."""
        file = PurePosixPath(path)
        if file.suffix.lower() == ".onnx":
            from trtsmith.graph.io import weight_locations  # Importing onnx takes a while.

            named = {str(file.parent / each) for each in weight_locations(self.folder / path)}
        else:
            named = {str(file.with_suffix(".pdiparams"))}
        return [each for each in self.files if each in named]

    def _fetch(self, files: Sequence[str]) -> None:
        if absent := [file for file in files if not (self.folder / file).is_file()]:
            log.info("Downloading %s", self._asked)
        for file in absent:
            self._download(file, self.name.revision)

    def _download(self, file: str, revision: str | None) -> Path:
        with self._explained(), self._quiet():
            return Path(
                self._client.hf_hub_download(self._asked.repository, file, revision=revision)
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
        import huggingface_hub.constants
        import huggingface_hub.errors
        import huggingface_hub.utils
    except ImportError as error:
        raise UnavailableError(
            "A name that starts with hf:// needs the hub's client. Install trtsmith's extra `hub`, "
            "or run `pip install huggingface-hub transformers`."
        ) from error
    return huggingface_hub
