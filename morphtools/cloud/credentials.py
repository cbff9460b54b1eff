"""Finds the application's default credentials, through google-auth."""

import json
import os
import pathlib
import tempfile
from typing import Any

from morphtools.errors import MorphtoolsError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_FILE = "application_default_credentials.json"


def default() -> Any:
    """Returns those of a key, a user, a federation, an impersonation or this machine."""
    import google.auth
    from google.auth import exceptions

    try:
        return _impersonated() or google.auth.default(_SCOPES)[0]
    except (exceptions.GoogleAuthError, KeyError, OSError, ValueError) as error:
        raise MorphtoolsError(
            "There are no Google Cloud credentials. Run `gcloud auth application-default login`, "
            f"or set GOOGLE_APPLICATION_CREDENTIALS to a key file. ({str(error)[:120]})"
        ) from error


def _impersonated() -> Any:
    """cloud-tpu-client holds google-auth at a release that does not read this kind of file."""
    import google.auth
    from google.auth import impersonated_credentials

    usual = os.path.join(os.environ.get("APPDATA", "~/.config"), "gcloud")
    stored = pathlib.Path(os.environ.get("CLOUDSDK_CONFIG", usual), _FILE).expanduser()
    path = pathlib.Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or stored)
    content = json.loads(path.read_bytes()) if path.is_file() else None
    if not isinstance(content, dict) or content.get("type") != "impersonated_service_account":
        return None
    with tempfile.TemporaryDirectory() as folder:  # Only its owner can read it.
        inner = pathlib.Path(folder, _FILE)
        inner.write_text(json.dumps(content["source_credentials"]))
        source, _ = google.auth.load_credentials_from_file(str(inner), _SCOPES)
    url = content["service_account_impersonation_url"]
    account = url.rpartition("/")[2].partition(":")[0]
    return impersonated_credentials.Credentials(
        source, account, _SCOPES, content.get("delegates"), iam_endpoint_override=url
    )
