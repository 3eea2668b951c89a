"""Where a user's runs, calibration and fetched data live, and how a team shares the place.

Whoever may write to the home may use all that is made in it, whatever the umask of its maker.
"""

import errno
import os
import shlex
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from perfmodel.spec.errors import BadInput
from perfmodel.spec.files import MAX_BYTES, read_text

if TYPE_CHECKING:
    from filelock import BaseFileLock

_ELSEWHERE = "set PERFMODEL_HOME to another folder."
_READ_WRITE = 0o666


def home() -> Path:
    if chosen := os.environ.get("PERFMODEL_HOME"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_data_path("perfmodel", appauthor=False)


def make_folder(folder: Path) -> None:
    """A folder directly in the home, unless it is there."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        _share(folder, folder.parent)


def lock_at(path: Path) -> "BaseFileLock":
    """A lock in a folder of the home, which any of its users can take."""
    from filelock import FileLock

    make_folder(path.parent)
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        _share(path, path.parent)
    return FileLock(path, mode=stat.S_IMODE(path.stat().st_mode))


def read_at_home(path: Path, limit: int = MAX_BYTES) -> str:
    """As `read_text`, but an error tells how to share the home."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise unreadable(path, error) from None
    return read_text(path, limit)


def unreadable(path: Path, error: OSError) -> BadInput:
    """For a file in the home folder."""
    return BadInput(f"{path}: cannot be read ({error.strerror}). {_remedy(path, error)}")


def unwritable(path: Path, error: OSError, what_is_safe: str = "") -> BadInput:
    """For a file in the home folder."""
    return BadInput(
        f"{path}: cannot be written ({error.strerror}). {what_is_safe}{_remedy(path, error)}"
    )


def _remedy(path: Path, error: OSError) -> str:
    """What to do about a file in the home folder that cannot be used."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"Free some space, or {_ELSEWHERE}"
    if not isinstance(error, PermissionError) or os.name != "posix":
        return f"Check its rights and its disk, or {_ELSEWHERE}"
    folder, path = home().absolute(), path.absolute()
    reached = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not reached.is_relative_to(folder):
        right = "write to" if os.access(reached, os.X_OK) else "enter"
        return f"Ask for the right to {right} {reached}, or {_ELSEWHERE}"
    status, name = folder.stat(), shlex.quote(str(folder))
    if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        if reached.lstat().st_uid != status.st_uid:
            return f"Have root run `chown -R {status.st_uid} {name}`, or {_ELSEWHERE}"
        return f"Give yourself the permission with `chmod -R u+rwX {name}`, or {_ELSEWHERE}"
    # In a sticky folder, only a file's owner can replace it.
    unstick = ",-t" * bool(status.st_mode & stat.S_ISVTX)
    if status.st_mode & stat.S_IWOTH:
        fix = f"`chmod -R a+rwX{unstick} {name}`"
    else:
        is_ours = status.st_gid in (os.getegid(), *os.getgroups())
        fix = f"`chgrp -R {status.st_gid if is_ours else 'GROUP'} {name} && "
        fix += f"chmod -R g+rwX{unstick} {name}`" + ", for a GROUP you share" * (not is_ours)
    return f"To share the folder, have the owner of its files run {fix}. Or {_ELSEWHERE}"


def write_whole(path: Path, content: bytes, shared: bool = False) -> None:
    """Replace a file in one step, so that a crash or a full disk leaves the old one intact.

    A link is followed, the file keeps its rights, and a pipe or a device is written to as it is.
    A `shared` file is one of the home's.
    """
    if path.exists() and not path.is_file():
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder, "content")
        if shared:
            _share(Path(folder), path.parent)  # so that anyone can clear it after a crash
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            _own_like(partial, path)
            shutil.copymode(path, partial)
        if shared:
            _share(partial, path.parent)
        partial.replace(path)


def _share(made: Path, folder: Path) -> None:
    """Open what was just made to those who may write to its folder."""
    mode = folder.stat().st_mode
    group = stat.S_IRWXG | stat.S_ISGID if mode & stat.S_IWGRP else 0
    everyone = stat.S_IRWXO if mode & stat.S_IWOTH else 0
    if rights := (group | everyone) & (mode if made.is_dir() else _READ_WRITE):
        _own_like(made, folder)
        with suppress(PermissionError):  # some network drives have one mode for all files
            made.chmod(made.stat().st_mode | rights)


def _own_like(made: Path, other: Path) -> None:
    """Take the other's group where the user is in it, and its owner where the user is root."""
    if os.name == "posix":
        status = other.stat()
        with suppress(OSError):
            os.chown(made, -1, status.st_gid)
            os.chown(made, status.st_uid, -1)
