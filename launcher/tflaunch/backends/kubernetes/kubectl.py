"""Talking to one namespace of one cluster through the user's own kubectl."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from typing import Any

from tflaunch import processes
from tflaunch.errors import UsageError

TIMEOUT = 30.0
_LOG_LINE = re.compile(r"[IWEF][0-9]{4} [0-9:.]+ +[0-9]+ ")


class KubectlError(Exception):
    """Its text is kubectl's or the server's, and may quote a secret."""


@dataclass(frozen=True)
class Kubectl:
    program: str
    kubeconfig: str
    context: str | None
    namespace: str | None

    @classmethod
    def pin(cls, context: str | None, namespace: str | None) -> Kubectl:
        """Fix today's defaults. After `kubectl config use-context`, the job would otherwise seem to be gone."""
        program = shutil.which("kubectl")
        if not program:
            raise UsageError('the spec has a "kubernetes" section, and there is no `kubectl` here. Install it.')
        files = filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep))
        kubectl = cls(os.path.abspath(program), os.pathsep.join(map(os.path.abspath, files)), context, namespace)
        known = kubectl.read("config", "view")
        context = context or known.get("current-context")
        if not context and os.environ.get("KUBERNETES_SERVICE_HOST"):  # in a pod, which has only its own cluster
            return kubectl
        contexts = {entry["name"]: entry["context"] for entry in known.get("contexts") or []}
        if context not in contexts:
            problem = f'no context "{context}"' if context else "no current context"
            fix = 'Set "context" under "kubernetes" to one of `kubectl config get-contexts`.'
            raise UsageError(f"kubectl has {problem}. {fix}")
        return replace(kubectl, context=context, namespace=namespace or contexts[context].get("namespace") or "default")

    def start(self, *args: str, **options: Any) -> subprocess.Popen[bytes]:
        # --request-timeout is left out, because with it kubectl ignores a pod's own credentials.
        where = [f"--{key}={value}" for key in ("context", "namespace") if (value := getattr(self, key))]
        program = self.program if os.path.exists(self.program) else "kubectl"
        env = {**os.environ, "KUBECONFIG": self.kubeconfig}
        try:
            return processes.start([program, *where, *args], stdout=subprocess.PIPE, env=env, **options)
        except OSError as error:
            raise KubectlError(f"cannot run {self.program}: {error.strerror}") from None

    def run(self, *args: str, stdin: bytes = b"") -> bytes:
        process = self.start(*args, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            output, errors = process.communicate(stdin, TIMEOUT)
        except subprocess.TimeoutExpired:
            raise KubectlError(f"no answer within {TIMEOUT:.0f} s") from None
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            lines = [line for line in errors.decode(errors="replace").splitlines() if not _LOG_LINE.match(line)]
            raise KubectlError("\n".join(dict.fromkeys(lines)) or f"kubectl ended with code {process.returncode}")
        return output

    def create(self, objects: list[dict[str, Any]], *options: str) -> None:
        """Unlike `apply`, `create` keeps no copy of a Secret in an annotation."""
        request = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.run("create", "--filename=-", *options, stdin=json.dumps(request).encode())

    def read(self, *args: str) -> dict[str, Any]:
        try:
            return json.loads(self.run(*args, "--output=json"))
        except ValueError:
            raise KubectlError("kubectl printed something other than JSON") from None
