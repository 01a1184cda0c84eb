"""Runs a pod's command with its environment, in network, mount and pid namespaces of its own."""

import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.deploy.chart import ROOT

# What stands in for an image is the environment in which its programs are found.
FULL_INSTALL = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "PYTHONPATH": str(ROOT)}

_UNSHARE = ["unshare", "--mount-proc", "--pid", "--kill-child"]
_INIT = 'mount --bind "$0" /etc/hosts && "$@"; exit $?'  # stays as process 1, like a pod's pause container


class Container:
    def __init__(self, release, pod, image, folder, hosts_file):
        self._release, self._pod, self._folder = release, pod, folder
        (spec,) = pod.spec["containers"]
        volumes = {volume["name"]: volume for volume in pod.spec.get("volumes", ())}
        self._mounts = {m["mountPath"]: self._provide(volumes[m["name"]]) for m in spec.get("volumeMounts", ())}
        command = [self._localize(word) for word in spec["command"] + spec.get("args", [])]
        environment = image | {variable["name"]: self._value(variable) for variable in spec["env"]}
        with (folder / "log").open("w") as log, pod.host.enter():
            self.process = subprocess.Popen(
                [*_UNSHARE, "sh", "-c", _INIT, hosts_file, *command], env=environment, cwd="/", stdout=log, stderr=log
            )

    def terminate(self):
        (init,) = psutil.Process(self.process.pid).children()
        (command,) = init.children()
        command.terminate()

    def _provide(self, volume):
        if "hostPath" in volume:
            return volume["hostPath"]["path"]
        folder = self._folder / volume["name"]
        folder.mkdir()
        if "secret" in volume:
            for key, text in self._release.secret(volume["secret"]["secretName"]).items():
                (folder / key).write_text(text)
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
