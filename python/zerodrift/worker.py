"""A child process in which transformers and `datasets` run.

Importing them takes seconds and 100 MB each, and several times that where they find PyTorch. An
import cannot be undone, and that memory would count against `max_memory` for the whole run. The
child starts at its first call, hides PyTorch, never uses the network, and can be stopped.
"""

import atexit
import contextlib
import gc
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, TypeVar

from zerodrift.errors import InputError, RunError
from zerodrift.memory import MIB, resident_bytes

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# The script's folder finds this package, and then goes last: a `datasets/` of the user's in it
# would hide the library.
_PROGRAM = """
import sys
installed, sys.path[:] = set(sys.path) - {""}, sys.argv[4:]
from zerodrift.worker import serve
sys.path.sort(key=lambda path: path not in installed)
serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
"""
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
_HIDDEN_MODULES = ("torch", "torchaudio", "torchcodec", "torchvision", "jax", "tensorflow")
_ITEMS_PER_REPLY = 256
_GROWTH = 32 * MIB
_NOT_PLAIN = "prompts and template variables must be plain data"


class _Child:
    def __init__(self) -> None:
        from multiprocessing import Pipe

        # The child's temporary files and its output. A killed child cannot remove them itself.
        self._scratch = Path(tempfile.mkdtemp(prefix="zerodrift-"))
        self._connection, theirs = Pipe()
        arguments = map(str, (theirs.fileno(), os.getpid(), self._scratch, *sys.path))
        with theirs, (self._scratch / "output").open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT | {"TMPDIR": str(self._scratch)},
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )

    def ask(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            request = pickle.dumps((function, args, kwargs))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"{_NOT_PLAIN}: {error}") from None
        try:
            self._connection.send_bytes(request)
            error_type, result = self._connection.recv()
        except (ConnectionError, EOFError):
            self._report_death()
        except BaseException:  # Its reply would be taken for that of the next call.
            self.stop()
            raise
        if error_type is not None:
            raise error_type(result)
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _report_death(self) -> NoReturn:
        cause = "it was killed, as happens when the machine runs out of memory"
        if (status := self.process.wait()) != -signal.SIGKILL:
            lines = (self._scratch / "output").read_text(errors="replace").strip().splitlines()
            cause = lines[-1] if lines else "it gave no reason"
        self.stop()
        raise RunError(
            f"the process that runs transformers and datasets died (status {status}): {cause}"
        ) from None


_lock = threading.RLock()
_child: _Child | None = None
_items: Iterator[Any]  # in the child of a stream


def call(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Runs a function of this package in the child. Paths must be absolute."""
    with _lock:
        return _running_child().ask(function, *args, **kwargs)  # type: ignore[no-any-return]


def stream(generator: Callable[..., Iterator[_Result]], *args: Any) -> Iterator[_Result]:
    """Runs a generator in the child, a few items at a time.

    It takes that child for itself, so no other thread can stop it halfway, and ends it, which frees
    all that the generator held.
    """
    global _child
    with _lock:
        child, _child = _running_child(), None
    try:
        child.ask(_open_stream, generator, args)
        while items := child.ask(_advance_stream):
            yield from items
    finally:
        child.stop()


def lasting_bytes() -> int:
    """What the child takes of `max_memory` if it keeps running, once it has its tokenizer."""
    return call(resident_bytes) + _GROWTH


def stop() -> None:
    """Frees the child's memory, once another thread's call is done. A later call starts another."""
    with _lock:
        _stop_now()


@atexit.register
def _stop_now() -> None:
    if _child is not None:
        _child.stop()


def _running_child() -> _Child:
    global _child
    if _child is None or _child.process.poll() is not None:
        _stop_now()
        _child = _Child()
    return _child


def _forget_child() -> None:
    """A fork must not share its parent's child, nor wait for a thread that it does not have."""
    global _child, _lock
    _child, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_child)


@contextlib.contextmanager
def refusing(subject: str) -> Iterator[None]:
    """Reports as bad input whatever a library raises about the user's files, which is anything."""
    try:
        yield
    except (InputError, ImportError):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        reason = f"{cause} is missing" if isinstance(cause, KeyError) else str(cause)
        raise InputError(f"{subject}: {' '.join(reason.split()) or type(cause).__name__}") from None


# The rest runs in the child.


class _HidingFinder(PathFinder):
    """To the libraries, the hidden modules are not installed."""

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname in _HIDDEN_MODULES else super().find_spec(fullname, path, target)


def serve(descriptor: int, parent: int, scratch: str) -> NoReturn:
    """Answers calls for as long as the parent lives."""
    from multiprocessing.connection import Connection

    sys.meta_path[sys.meta_path.index(PathFinder)] = _HidingFinder
    gc.set_threshold(100_000)  # Imports make many objects, and hardly any garbage.
    threading.Thread(target=_end_with, args=[parent, scratch], daemon=True).start()
    connection: Connection[Any, Any] = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.send_bytes(_answer(connection.recv_bytes()))
    _end(scratch)


def _answer(request: bytes) -> bytes:
    try:
        with refusing(_NOT_PLAIN):  # such as a function of the user's script
            function, args, kwargs = pickle.loads(request)
        return pickle.dumps((None, function(*args, **kwargs)))
    except InputError as error:
        return pickle.dumps((InputError, str(error)))
    except BaseException as error:  # A panic in `tokenizers` is no Exception.
        return pickle.dumps((RunError, f"{type(error).__name__}: {error}"))


def _end_with(parent: int, scratch: str) -> NoReturn:
    """A closed connection is not enough: a call may be long, and a fork may hold the other end."""
    while os.getppid() == parent:
        time.sleep(0.2)
    _end(scratch)


def _end(scratch: str) -> NoReturn:
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _open_stream(generator: Callable[..., Iterator[Any]], args: tuple[Any, ...]) -> None:
    global _items
    _items = generator(*args)


def _advance_stream() -> list[Any]:
    return list(itertools.islice(_items, _ITEMS_PER_REPLY))
