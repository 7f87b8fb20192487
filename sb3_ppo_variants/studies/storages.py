"""Where a study is kept, how its workers take turns, and how a dead trial is told from a live one."""

import sqlite3
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import optuna
import sqlalchemy
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from sb3_ppo_variants.errors import ConfigError, missing_extra
from sb3_ppo_variants.files import Output, lock_in

# Any number serves, so long as every worker uses the same one.
_ADVISORY_LOCK = 0x50504F56
_MISSED_HEARTBEATS = 3


class Storage(Protocol):
    optuna: Any

    def turn(self) -> AbstractContextManager[Any]:
        """Excludes every other worker. A killed holder's turn ends by itself."""

    def vouching_for(self, study: optuna.Study, number: int) -> AbstractContextManager[Any]:
        """Marks a trial as alive for as long as this process is."""

    def fail_dead_trials(self, study: optuna.Study) -> None: ...


@dataclass(frozen=True)
class Location:
    """A journal file or a database URL. The URL may hold a password, so it is never shown."""

    address: str = field(repr=False)
    heartbeat_seconds: int

    @classmethod
    def of(cls, storage: str | None, run_dir: Path, heartbeat_seconds: int) -> "Location":
        if storage is None or (storage.endswith(".log") and "://" not in storage):
            journal = Path(storage or run_dir / "study.log").absolute()
            Output(journal, "study's journal", _is_journal, may_be_edited=True)
            return cls(str(journal), heartbeat_seconds)
        scheme = storage.partition("://")[0].partition("+")[0]
        if scheme not in ("postgresql", "postgres", "sqlite"):
            raise ConfigError(
                "The storage must be a postgresql:// or sqlite:/// URL, or a journal file that ends in .log"
            )
        if storage.count("@") > 1:
            raise ConfigError("The storage URL has more than one '@': write one in a password as %40")
        if scheme == "sqlite" and (file := storage.partition(":///")[2].partition("?")[0]):
            Output(Path(file), "study's database", _is_optuna_database, may_be_edited=True)
        return cls(storage, heartbeat_seconds)

    @property
    def name(self) -> str:
        """The file's or the database's, which stays the same when a folder moves or a password changes."""
        return Path(self.address.partition("?")[0] if "://" in self.address else self.address).name

    @contextmanager
    def opened(self) -> Iterator[Storage]:
        if "://" not in self.address:
            yield _Journal(Path(self.address))
            return
        try:
            url = sqlalchemy.make_url(self.address)
        except (sqlalchemy.exc.ArgumentError, ValueError):
            raise ConfigError("The storage URL is not of the form postgresql://user:password@host:port/name") from None
        if url.drivername in ("postgres", "postgresql"):
            if not find_spec("psycopg"):
                raise missing_extra("postgres", "PostgreSQL storage", '"psycopg[binary]"')
            url = url.set(drivername="postgresql+psycopg")
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        try:
            database = _Database(engine, self.heartbeat_seconds)
            try:
                yield database
            finally:
                database.optuna.remove_session()
                database.optuna.engine.dispose()
        except sqlalchemy.exc.DBAPIError as error:
            message = " ".join(str(error.orig).split())
            for secret in filter(None, (url.password, url.query.get("password"))):
                message = message.replace(str(secret), "***")
            raise ConfigError(f"The storage cannot be used: {message}") from None


def _is_journal(path: Path) -> bool:
    """A kill may have cut even its first line short."""
    beginning = b'{"op_code":'
    with path.open("rb") as file:
        return beginning.startswith(file.read(len(beginning)))


def _is_optuna_database(path: Path) -> bool:
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        # Another command may be half way through making Optuna's tables.
        return {"studies", "version_info"} <= tables or tables <= {"studies"}
    return False


def _trial_id(study: optuna.Study, number: int) -> int:
    storage = study._storage
    return storage.get_trial_id_from_study_id_trial_number(storage.get_study_id_from_name(study.study_name), number)


def fail_trial(study: optuna.Study, number: int, reason: str) -> None:
    try:
        study._storage.set_trial_user_attr(_trial_id(study, number), "error", reason)
        study.tell(number, state=TrialState.FAIL, skip_if_finished=True)
    except optuna.exceptions.UpdateFinishedTrialError:
        pass  # it finished while we were looking


class _JournalLock:
    """Optuna's own lock outlives a killed holder. This one is the operating system's, and mends a torn last line."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, FileLock(_lock_file(path, "write"))

    def acquire(self) -> bool:
        self._lock.acquire(poll_interval=0.002)
        with self._path.open("rb+") as file:
            if (size := file.seek(0, 2)) and file.seek(size - 1) >= 0 and file.read(1) != b"\n":
                file.truncate(self._path.read_bytes().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._lock.release()


def _lock_file(journal: Path, name: str) -> Path:
    return journal.with_name(f".{journal.name}.locks") / name


class _Journal:
    """A journal has no heartbeat. Instead, a live trial holds a lock on a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        _lock_file(path, "turn").parent.mkdir(parents=True, exist_ok=True)
        lock: Any = _JournalLock(path)
        self.optuna = optuna.storages.JournalStorage(JournalFileBackend(str(path), lock))

    def turn(self) -> AbstractContextManager[Any]:
        return FileLock(_lock_file(self._path, "turn")).acquire(poll_interval=0.005)

    def vouching_for(self, study: optuna.Study, number: int) -> AbstractContextManager[Any]:
        study_id = self.optuna.get_study_id_from_name(study.study_name)
        return FileLock(_lock_file(self._path, f"trial_{study_id}_{number}"), timeout=0)

    def fail_dead_trials(self, study: optuna.Study) -> None:
        for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            try:
                with self.vouching_for(study, trial.number):
                    fail_trial(study, trial.number, "its process died")
            except Timeout:
                continue


class _Database:
    def __init__(self, engine: sqlalchemy.Engine, heartbeat_seconds: int) -> None:
        self._engine, self._interval = engine, heartbeat_seconds
        # Machines that start together would race to create the tables.
        with self.turn(), warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            self.optuna = optuna.storages.RDBStorage(
                engine.url.render_as_string(hide_password=False),
                engine_kwargs={"pool_pre_ping": True},
                heartbeat_interval=heartbeat_seconds,
                grace_period=_MISSED_HEARTBEATS * heartbeat_seconds,
            )

    @contextmanager
    def turn(self) -> Iterator[None]:
        if self._engine.dialect.name == "sqlite":
            with lock_in(Path(self._engine.url.database or "").absolute().parent, "database"):
                yield
            return
        with self._engine.begin() as connection:
            connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
            yield

    @contextmanager
    def vouching_for(self, study: optuna.Study, number: int) -> Iterator[None]:
        # Optuna beats only inside study.optimize, which cannot hold a total across workers.
        trial_id = _trial_id(study, number)
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(self._interval):
                self.optuna.record_heartbeat(trial_id)

        self.optuna.record_heartbeat(trial_id)
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def fail_dead_trials(self, study: optuna.Study) -> None:
        # A trial gets its config within the turn that starts it, after its first heartbeat.
        for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if "config" not in trial.user_attrs:
                fail_trial(study, trial.number, "its process died")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            optuna.storages.fail_stale_trials(study)
