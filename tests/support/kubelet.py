"""Stands in for a kubelet, a container runtime and cluster DNS. Needs root.

Each pod's own command runs as the pod's user, in its own network and under its own root folder. That holds the
system, this checkout, a copy of the test's project as the image's working folder, and the pod's volume.
"""

import base64
import os
import re
import secrets
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from control_plane import NODE
from lab import ROOT

IMAGE = "registry.example/train:1"
INDEX = "batch.kubernetes.io/job-completion-index"
ZONE = timezone(timedelta(hours=2))  # a kubelet stamps lines in its node's time


def ip(network, *commands):
    script = "\n".join(commands)
    subprocess.run(["ip", "-n", network, "-batch", "-"], input=script, text=True, check=True)


def remove_network(network):
    kill_all(network)
    subprocess.run(["ip", "netns", "delete", network], check=True)


def kill_all(network):
    while pids := subprocess.run(["ip", "netns", "pids", network], capture_output=True, check=True).stdout.split():
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


def expand(text, env):
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[1] is None else env.get(found[1], found[0]), text)


class Container:
    def __init__(self, kubelet, pod, number):
        self.pod, self.name, self.lines, self.code, self.reason = pod, pod["metadata"]["name"], [], None, None
        self.rank = int(pod["metadata"]["annotations"][INDEX])
        self.address, self.network = f"198.18.0.{number}", f"{kubelet.network}-{number}"
        self.root = kubelet.folder / self.name
        self.workdir = self.root / "app"
        self.signalled, self.reported = None, False

    def start(self, kubelet):
        spec, user = self.pod["spec"], self.pod["spec"]["securityContext"]
        (container,) = spec["containers"]
        subprocess.run(["ip", "netns", "add", self.network], check=True)
        link = "pod" + self.address.split(".")[-1]
        ip(
            kubelet.network,
            f"link add {link} type veth peer name eth0 netns {self.network}",
            f"link set {link} master hub up",
        )
        ip(self.network, "link set lo up", f"addr add {self.address}/24 dev eth0", "link set eth0 up")
        shutil.copytree(kubelet.project, self.workdir)
        (self.root / "tmp").mkdir()
        for folder in (self.workdir, self.root / "tmp", kubelet.volume):
            os.chown(folder, user["runAsUser"], user["fsGroup"])
        system = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") if os.path.exists(path)]
        mounts = [(path, path, "bind,ro") for path in (*system, ROOT, sys.prefix, sys.base_prefix)]
        mounts += [(path, path, "rbind") for path in ("/dev", "/proc", "/sys")]
        mounts += [(kubelet.volume, mount["mountPath"], "bind") for mount in container["volumeMounts"]]
        steps = [["hostname", spec["hostname"]]]
        for source, target, options in mounts:
            steps += [["mkdir", "-p", f"{self.root}{target}"], ["mount", "-o", options, source, f"{self.root}{target}"]]
        steps.append(["mount", "--bind", kubelet.hosts, self.root / "etc/hosts"])
        script = " && ".join(shlex.join(map(str, step)) for step in steps) + ' && exec "$@"'
        env = self.environment(kubelet, container)
        enter = ["nsenter", f"--net=/run/netns/{self.network}", "unshare", "--mount", "--uts", "sh", "-c", script, "-"]
        enter += ["chroot", f"--userspec={user['runAsUser']}:{user['runAsGroup']}", self.root, "env", "-C", "/app"]
        self.process = subprocess.Popen(
            [*enter, *(expand(word, env) for word in container["command"] + container["args"])],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            umask=0o022,
        )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def environment(self, kubelet, container):
        env = {"PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin", **kubelet.image_env}
        for source in container.get("envFrom", []):
            data = kubelet.namespace.call("GET", f"secrets/{source['secretRef']['name']}")["data"]
            env |= {key: base64.b64decode(value).decode() for key, value in data.items()}
        for variable in container["env"]:
            if "valueFrom" in variable:
                key = re.fullmatch(r"metadata\.annotations\['(.*)'\]", variable["valueFrom"]["fieldRef"]["fieldPath"])[
                    1
                ]
                env[variable["name"]] = self.pod["metadata"]["annotations"][key]
            else:
                env[variable["name"]] = expand(variable.get("value", ""), env)
        return env

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                self.lines.append((datetime.now(ZONE), line))

    def reap(self):
        if self.code is None and (code := self.process.poll()) is not None:
            remove_network(self.network)
            self._reader.join()
            self.code = code if code >= 0 else 128 - code

    def kill(self, reason=None):
        self.reason = reason
        self.process.kill()

    @property
    def output(self):
        return b"".join(line for _, line in self.lines).decode(errors="replace")

    def ending(self):
        # Kubernetes waits 10 s or more from this time before it replaces a pod, which no test needs to sit out.
        finished = (datetime.now(timezone.utc) - timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
        reason = self.reason or ("Error" if self.code else "Completed")
        message = self.output[-2048:] if self.code else ""
        return {"exitCode": self.code, "reason": reason, "message": message, "finishedAt": finished}


class LogHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        container = self.server.kubelet.containers[url.path.split("/")[3]]
        since = datetime.fromisoformat(query.get("sinceTime", "2000-01-01T00:00:00Z").replace("Z", "+00:00"))
        self.send_response(200)
        self.end_headers()
        sent = 0
        with suppress(OSError):
            while True:
                last = "follow" not in query or container.code is not None
                lines = container.lines[sent:]
                sent += len(lines)
                for at, line in (entry for entry in lines if entry[0] >= since):
                    stamp = f"{at:%Y-%m-%dT%H:%M:%S.%f}000+02:00 " if "timestamps" in query else ""
                    self.wfile.write(stamp.encode() + line)
                if last:
                    return
                time.sleep(0.05)

    def log_message(self, *_):
        pass


class Kubelet:
    """It serves the pods of one namespace, and has only the image `IMAGE`."""

    def __init__(self, namespace, folder, project):
        self.namespace, self.folder, self.project = namespace, folder, project
        self.volume, self.hosts, self.network = folder / "volume", folder / "hosts", f"tfl{secrets.token_hex(3)}"
        self.containers, self.image_env = {}, {}
        self.held = set()  # ranks whose end is not reported yet
        self._closing, self._error = threading.Event(), None

    def __enter__(self):
        self.volume.mkdir(parents=True)
        self.hosts.write_text("")
        self.hosts.chmod(0o644)
        plane, tls = self.namespace.plane, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(plane.certificate, plane.key)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), LogHandler)
        self._server.socket, self._server.kubelet = tls.wrap_socket(self._server.socket, server_side=True), self
        status = {
            "allocatable": {"cpu": "8", "memory": "32Gi", "pods": "100"},
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._server.server_port}},
        }
        plane.create("nodes", NODE, metadata={"labels": {"pool": "train"}}, status=status)
        subprocess.run(["ip", "netns", "add", self.network], check=True)
        ip(self.network, "link add hub type bridge", "link set hub up")
        self._threads = [
            threading.Thread(target=self._loop),
            threading.Thread(target=self._server.serve_forever, args=[0.05]),
        ]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        for thread in self._threads:
            thread.join()
        self._server.server_close()
        for container in self.containers.values():
            container.kill()
            container.process.wait()
            container.reap()
            print(f"--- {container.name} ended with {container.code} ---\n{container.output[-6000:]}")
        remove_network(self.network)
        for job in self.namespace.list("jobs"):
            self.namespace.call("DELETE", f"jobs/{job['metadata']['name']}", {"propagationPolicy": "Background"})
        self.namespace.call("DELETE", "pods", {"gracePeriodSeconds": 0})
        self.namespace.plane.request("DELETE", f"/api/v1/nodes/{NODE}")
        assert not self._error, self._error

    def running(self, rank):
        return next((one for one in list(self.containers.values()) if one.rank == rank and one.code is None), None)

    def _loop(self):
        while not self._closing.wait(0.1):
            try:
                for pod in self.namespace.list("pods"):
                    with suppress(FileNotFoundError):
                        if pod["spec"].get("nodeName"):
                            self._sync(pod)
            except Exception:
                self._error = self._error or traceback.format_exc()

    def _sync(self, pod):
        name, grace = pod["metadata"]["name"], pod["metadata"].get("deletionGracePeriodSeconds")
        container = self.containers.get(name)
        if container:
            container.reap()
        if container and container.code is None:
            if grace is not None and container.signalled is None:
                container.signalled = time.monotonic()
                container.process.terminate()
            if grace is not None and time.monotonic() > container.signalled + grace:
                container.kill()
        elif container and container.rank in self.held:
            return
        elif container and not container.reported:
            container.reported = True
            self._report(pod, "Failed" if container.code else "Succeeded", terminated=container.ending())
        elif grace is not None:
            self.namespace.call("DELETE", f"pods/{name}", {"gracePeriodSeconds": 0})
        elif not container and (image := pod["spec"]["containers"][0]["image"]) != IMAGE:
            waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{image}"'}
            self._report(pod, "Pending", waiting=waiting)
        elif not container:
            container = Container(self, pod, len(self.containers) + 1)
            container.start(self)
            self.containers[name] = container
            self._publish()
            self._report(pod, "Running", running={})

    def _report(self, pod, phase, **state):
        (container,) = pod["spec"]["containers"]
        status = {"name": container["name"], "image": container["image"], "state": state}
        patch = {"status": {"phase": phase, "containerStatuses": [status]}}
        self.namespace.call("PATCH", f"pods/{pod['metadata']['name']}/status", patch)

    def _publish(self):
        """A pod has a name only under a headless Service that selects it. A replacement has a new address."""
        services = {one["metadata"]["name"]: one["spec"] for one in self.namespace.list("services")}
        lines = ["127.0.0.1 localhost\n"]
        for container in (one for one in self.containers.values() if one.code is None):
            spec, labels = container.pod["spec"], container.pod["metadata"]["labels"]
            service = services.get(spec["subdomain"])
            if service and service["clusterIP"] == "None" and service["selector"].items() <= labels.items():
                lines.append(f"{container.address} {spec['hostname']}.{spec['subdomain']} {spec['hostname']}\n")
        with open(self.hosts, "r+") as file:  # in place, since the pods have this very file mounted
            file.write("".join(lines))
            file.truncate()
