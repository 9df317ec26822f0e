"""A real Kubernetes control plane on loopback, with one node that `kubelet.py` plays."""

import json
import secrets
import socket
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress

from lab import ROOT, until

PROGRAMS = ROOT / ".venv/kubernetes/bin"
CONTROLLERS = "job,serviceaccount,garbagecollector,resourcequota,persistentvolume-binder"
NODE = "node-1"
# What docs/kubernetes.md says that a user needs. Every command of the tests runs with no more.
RIGHTS = [
    {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["create", "list", "delete"]},
    {"apiGroups": [""], "resources": ["secrets", "services"], "verbs": ["create", "delete"]},
    {"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": ["create", "delete"]},
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "delete"]},
    {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["events"], "verbs": ["list"]},
]
_GROUPS = {"jobs": "batch", "networkpolicies": "networking.k8s.io"}
_GROUPS |= dict.fromkeys(("roles", "rolebindings"), "rbac.authorization.k8s.io")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class ControlPlane:
    def __init__(self, folder):
        self.folder, self._daemons = folder, []
        self.key, self.certificate = folder / "key.pem", folder / "certificate.pem"
        self._tokens = {user: secrets.token_hex(16) for user in ("admin", "alice")}

    def start(self):
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", self.key, "-out", self.certificate]
        subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files], check=True)
        self._tls = ssl.create_default_context(cafile=self.certificate)
        (self.folder / "tokens").write_text("{admin},admin,1,system:masters\n{alice},alice,2\n".format(**self._tokens))
        client, peer, port = (f"127.0.0.1:{port}" for port in free_ports(3))
        self.server = f"https://{port}"
        self._daemon(
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=f"http://{client}",
            advertise_client_urls=f"http://{client}",
            listen_peer_urls=f"http://{peer}",
        )
        self._daemon(
            "kube-apiserver",
            etcd_servers=f"http://{client}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port.split(":")[1],
            endpoint_reconciler_type="none",
            tls_cert_file=self.certificate,
            tls_private_key_file=self.key,
            token_auth_file=self.folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="test",
            service_account_key_file=self.key,
            service_account_signing_key_file=self.key,
            service_cluster_ip_range="198.19.0.0/24",
            disable_admission_plugins="TaintNodesByCondition",
        )
        until(self._is_ready)
        common = {"kubeconfig": self.write_kubeconfig(self.folder / "admin", "admin"), "secure_port": 0}
        self._daemon(
            "kube-controller-manager",
            **common,
            leader_elect="false",
            controllers=CONTROLLERS,
            pvclaimbinder_sync_period="1s",
        )
        self._daemon("kube-scheduler", **common, leader_elect="false")

    def _daemon(self, program, **options):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        with open(self.folder / f"{program}.log", "ab") as log:
            self._daemons.append(subprocess.Popen([PROGRAMS / program, *flags], stdout=log, stderr=log, env={}))

    def _is_ready(self):
        assert all(daemon.poll() is None for daemon in self._daemons), f"a daemon has ended: see {self.folder}"
        with suppress(OSError):
            return self.request("GET", "/readyz") == b"ok"

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.kill()
            daemon.wait()

    def write_kubeconfig(self, path, user, namespace="default", server=None):
        cluster = {"server": server or self.server, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self._tokens[user]}}],
            "contexts": [
                {"name": name, "context": {"cluster": "test", "user": user, "namespace": space}}
                for name, space in (("test", namespace), ("other", "default"))
            ],
            "current-context": "test",
        }
        path.with_suffix(".new").write_text(json.dumps(config))
        return path.with_suffix(".new").replace(path)

    def request(self, method, path, body=None):
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._tokens['admin']}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        try:
            with opener.open(urllib.request.Request(self.server + path, data, headers, method=method)) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            raise (FileNotFoundError if error.code == 404 else OSError)(error.read().decode()) from None

    def create(self, resource, name, **body):
        self.request("POST", f"/api/v1/{resource}", {"metadata": {"name": name, **body.pop("metadata", {})}, **body})


class Namespace:
    """It enforces the `restricted` Pod Security level, and has a bound claim named `checkpoints`."""

    def __init__(self, plane):
        self.plane, self.name = plane, f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        plane.create("namespaces", self.name, metadata={"labels": labels})
        self.create("roles", "user", rules=RIGHTS)
        subjects = [{"kind": "User", "name": "alice"}]
        self.create("rolebindings", "user", subjects=subjects, roleRef={"kind": "Role", "name": "user"})
        size, modes = {"storage": "1Gi"}, ["ReadWriteMany"]
        plane.create(
            "persistentvolumes",
            self.name,
            spec={"capacity": size, "accessModes": modes, "hostPath": {"path": "/unused"}},
        )
        claim = {"accessModes": modes, "resources": {"requests": size}, "volumeName": self.name}
        self.create("persistentvolumeclaims", "checkpoints", spec=claim)
        until(lambda: self.list("serviceaccounts"))
        until(lambda: self.call("GET", "persistentvolumeclaims/checkpoints")["status"]["phase"] == "Bound")

    def call(self, method, path, body=None):
        group = _GROUPS.get(path.split("/")[0])
        prefix = f"/apis/{group}/v1" if group else "/api/v1"
        return json.loads(self.plane.request(method, f"{prefix}/namespaces/{self.name}/{path}", body))

    def create(self, resource, name, **body):
        return self.call("POST", resource, {"metadata": {"name": name}, **body})

    def list(self, resource):
        return self.call("GET", resource)["items"]

    def objects(self):
        """All that tflaunch may have made, as `resource/name`."""
        resources = ("jobs", "networkpolicies", "secrets", "services")
        return [f"{resource}/{one['metadata']['name']}" for resource in resources for one in self.list(resource)]

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.call("POST", f"pods/{pod}/eviction", eviction)
