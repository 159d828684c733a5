"""From a path to the storage behind it. Object storage is loaded only when a URL asks for it."""

from tracestore.errors import InvalidInputError, RunNotFoundError
from tracestore.store.backends.folder import LocalFolder
from tracestore.store.backends.paths import Location, Options, PathLike, Remote, location
from tracestore.store.backends.sources import PRIVATE, RUN, Folder, Source
from tracestore.store.backends.zipped import ZipSource


def folder_at(place: Location, owner: str = RUN) -> Folder:
    if isinstance(place, Remote):
        from tracestore.store.backends.bucket.folder import BucketFolder

        return BucketFolder(place, owner)
    return LocalFolder(place, owner)


def locate(path: PathLike, storage_options: Options = None) -> Source:
    """The run or archive at `path`, which must exist."""
    folder = folder_at(location(path, storage_options))
    if folder.is_run:
        return folder
    if not folder.exists(""):
        raise RunNotFoundError(f"There is no run at {folder.path}: the path does not exist.")
    if not folder.is_file:
        raise RunNotFoundError(
            f"{folder.path} is not a tracestore run or archive: it has no {PRIVATE} folder. If it "
            "is Zarr that has lost that folder, ts.convert takes its draws as they are."
        )
    start = folder.using("", lambda file: file.size() and file.fetch(0, 2))
    if start != b"PK" or not (archive := ZipSource(folder)).is_run:
        raise RunNotFoundError(
            f"{folder.path} is not a tracestore run or archive. Unpack a tar file, or a zip of "
            "several runs, and name one run's folder. ts.convert takes other tools' files."
        )
    return archive


def locate_writable(path: PathLike, storage_options: Options = None) -> Location:
    source = locate(path, storage_options)
    if not isinstance(source, Folder):
        raise InvalidInputError(
            f"{source.path} is an archive, which is read-only. If ts.archive made it, ts.restore "
            "makes a run of it. Otherwise unzip it."
        )
    return source.path
