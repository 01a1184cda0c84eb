"""Runs a pod's command with its environment, as its user, on a read-only root, in namespaces of its own."""

import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.paths import ROOT

# What stands in for an image is the environment in which its programs are found.
FULL_INSTALL = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PYTHONPATH": str(ROOT)}

_UNSHARE = ["unshare", "--mount-proc", "--pid", "--kill-child"]
# The shell stays as process 1, like a pod's pause container.
_INIT = """
set -e
mount --bind {hosts_file} /etc/hosts
mount --bind {folder} {folder}
mount -o remount,bind,ro /
"$@"
exit
"""
# The interpreter and the checkout may lie in root's home.
_MAY_READ = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", "--securebits=+no_setuid_fixup"]


class Container:
    def __init__(self, release, pod, image, folder, hosts_file):
        self._release, self._pod, self._folder = release, pod, folder
        (spec,) = pod.spec["containers"]
        volumes = {volume["name"]: volume for volume in pod.spec.get("volumes", ())}
        self._mounts = {m["mountPath"]: self._provide(volumes[m["name"]]) for m in spec.get("volumeMounts", ())}
        environment = image | {"USER": "kvrelay", "TMPDIR": self._localize("/tmp")}
        environment |= {variable["name"]: self._value(variable) for variable in spec["env"]}
        command = [_expand(self._localize(word), environment) for word in spec["command"] + spec.get("args", [])]
        user = pod.spec["securityContext"]
        ids = [f"--reuid={user['runAsUser']}", f"--regid={user['runAsGroup']}", "--clear-groups"]
        init = ["sh", "-c", _INIT.format(hosts_file=hosts_file, folder=folder), "init"]
        with (folder / "log").open("w") as log, pod.host.enter():
            words = [*_UNSHARE, *init, "setpriv", *ids, *_MAY_READ, *command]
            self.process = subprocess.Popen(words, env=environment, cwd="/", stdout=log, stderr=log)

    def terminate(self):
        (init,) = psutil.Process(self.process.pid).children()
        (command,) = init.children()
        command.terminate()

    def _provide(self, volume):
        if "hostPath" in volume:
            return volume["hostPath"]["path"]
        folder = self._folder / volume["name"]
        folder.mkdir()
        folder.chmod(0o777)
        if "secret" in volume:
            data = self._release.secret(volume["secret"]["secretName"])
            for item in volume["secret"].get("items", [{"key": key, "path": key} for key in data]):
                (folder / item["path"]).write_text(data[item["key"]])
        return str(folder)

    def _localize(self, text):
        """Volumes are not mounted: a path in one is rewritten to where it lies."""
        return re.sub(rf"(?:^|(?<==))({'|'.join(self._mounts) or '$.'})(?=/|$)", lambda m: self._mounts[m[1]], text)

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._release.secret(name)[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return {"status.podIP": self._pod.host.ipv4, "metadata.name": self._pod.name}[path]
        return self._localize(variable["value"])


def _expand(word, environment):
    return re.sub(r"\$\((\w+)\)", lambda match: environment.get(match[1], match[0]), word)
