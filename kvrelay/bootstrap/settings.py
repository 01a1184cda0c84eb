"""Where a bootstrap server keeps its records. Each field is a flag and a `KVRELAY_*` environment variable."""

from dataclasses import dataclass, fields

from kvrelay.protocol.errors import StartupError
from kvrelay.settings import flag, flag_name

_REQUIRED_WITH = (
    ("etcd_user", "etcd_password"),
    ("etcd_password", "etcd_user"),
    ("etcd_key", "etcd_cert"),
)


@dataclass(frozen=True)
class EtcdSettings:
    etcd: str | None = flag(None, "Keep the directory in etcd: its members' URLs, with commas. Default: in memory.")
    etcd_prefix: str = flag("/kvrelay", "What this cluster's keys start with.")
    etcd_ca: str | None = flag(None, "A PEM file of the authorities that vouch for etcd. Default: the system's.")
    etcd_cert: str | None = flag(None, "A PEM file with the client certificate.")
    etcd_key: str | None = flag(None, "A PEM file with the certificate's key. Default: it is in --etcd-cert.")
    etcd_user: str | None = flag(None, "The etcd user.")
    etcd_password: str | None = flag(None, "The user's password. Other processes can read a flag: prefer the variable.")
    state_file: str | None = flag(
        None, "Without etcd, the file that keeps the desired state. Default: one that lasts until an orderly stop."
    )

    def __post_init__(self) -> None:
        if self.etcd is not None and self.state_file is not None:
            raise StartupError("give --etcd or --state-file, not both")
        changed = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        given = [name for name in changed if name != "state_file"]
        for name, needed in (*((name, "etcd") for name in given), *_REQUIRED_WITH):
            if name in given and needed not in given:
                raise StartupError(f"{flag_name(name)} needs {flag_name(needed)}")
