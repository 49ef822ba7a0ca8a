"""The `--out` folder of a job."""

import contextlib
import importlib
import json
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sparkdl_criteria.apps import report
from sparkdl_criteria.core.files import local_path, write_atomically

_METRICS = "metrics.json"


class ResultFolder:
    """Takes a job's model, metrics and report. It is checked up front, so that a bad folder costs no training run."""

    def __init__(self, owner: str, path: str, files: Sequence[str], overwrite: bool) -> None:
        self.path, self._files = local_path(owner, path), [*files, report.FILE, _METRICS]
        self._owner, self._overwrite = owner, overwrite
        if not path:
            raise ValueError(f"{owner}: --out is empty, expected the path of a folder")
        importlib.import_module("matplotlib")  # The report will need it.
        if earlier := self._existing_file():
            raise FileExistsError(f"{owner}: {path} already holds {earlier}; choose another --out or pass --overwrite")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise OSError(f"{owner}: cannot write into {path} ({error.strerror}); choose another --out") from None

    def write(
        self,
        save: Callable[[Path], None],
        metrics: dict[str, Any],
        slices: bytes | None = None,
        stale: Sequence[str] = (),
    ) -> None:
        """Let `save` fill a temporary folder, then move its files in. The metrics come last and mark completion.

        `stale` are the files of an earlier result, which are removed if this one has none of their name.
        """
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=self.path) as temporary:
            staging = Path(temporary)
            save(staging)
            write_atomically(staging / report.FILE, report.render(self._owner, metrics, slices))
            write_atomically(
                staging / _METRICS, json.dumps(_json_safe(metrics), indent=2, default=str).encode() + b"\n"
            )
            if self._existing_file():
                aside = staging.rename(staging.with_name(staging.name.replace(".unfinished", "result")))
                raise FileExistsError(
                    f"{self._owner}: another job has written into {self.path}; this result is in {aside}"
                )
            (self.path / _METRICS).unlink(missing_ok=True)
            written = [file.relative_to(staging) for file in sorted(staging.rglob("*")) if file.is_file()]
            for name in set(map(Path, stale)).difference(written):
                (self.path / name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # Only a subfolder that is now empty goes.
                    (self.path / name).parent.rmdir()
            for name in sorted(written, key=lambda name: name == Path(_METRICS)):
                (self.path / name).parent.mkdir(exist_ok=True)
                (staging / name).replace(self.path / name)

    def _existing_file(self) -> str | None:
        """The name of an existing file that may not be overwritten, if there is one."""
        return next((name for name in self._files if not self._overwrite and (self.path / name).exists()), None)


def _json_safe(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_json_safe, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
