"""One model's config.json, from the Hugging Face cache or the Hub. Slow to import."""

import io
import os
from functools import lru_cache
from pathlib import Path

from huggingface_hub import constants, get_token, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import GatedRepoError, get_session, hf_raise_for_status, validate_repo_id

from perfmodel.spec.errors import InvalidJob
from perfmodel.spec.files import MAX_BYTES, as_text

TIMEOUT_S = 5.0


def is_model_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return name.isascii() and not name.endswith(".json")


def cached_file(name: str, file: str) -> Path | None:
    """That of the main branch, or else of the revision that was fetched last."""
    repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    try:
        if isinstance(main := try_to_load_from_cache(name, file), str):
            return Path(main)
        others = filter(Path.is_file, repository.glob(f"snapshots/*/{file}"))
        return max(others, key=lambda path: path.lstat().st_mtime, default=None)
    except (OSError, ValueError):
        return None


def download_config(name: str) -> str | None:
    """None if the Hub has no such model, or does not answer."""
    # huggingface_hub reads the environment once, on import, and a script may have set it since.
    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        if os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off"):
            return None
    url = hf_hub_url(
        name, constants.CONFIG_NAME, endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
    )
    try:
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    except Exception:  # a login that can't be read or renewed; public models need none
        token = None
    result = _get(url, token)
    if isinstance(result, GatedRepoError):
        raise InvalidJob(
            f"{name} is a gated model. Accept its licence on the Hub and set HF_TOKEN, "
            "or give the path of its config.json.",
            "model.name",
        )
    if not isinstance(result, bytes):
        return None
    if len(result) > MAX_BYTES:
        raise InvalidJob(
            f"{name}: its config.json is over the size limit. Check the id.", "model.name"
        )
    return as_text(io.BufferedReader(io.BytesIO(result))).read()


@lru_cache(maxsize=256)
def _get(url: str, token: str | None) -> bytes | Exception:
    """Failures are cached too, so that a batch of jobs asks, and waits, only once.

    `hf_hub_download` retries a Hub that is down for 23 s, and its headers, like those of
    `build_hf_headers`, carry telemetry that only a setting of the whole process turns off.
    """
    headers = {"User-Agent": "perfmodel", "Range": f"bytes=0-{MAX_BYTES}"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    try:
        response = get_session().get(url, headers=headers, timeout=TIMEOUT_S)
        hf_raise_for_status(response)
    except Exception as error:  # of requests or of httpx, by huggingface_hub's version
        return error
    return bytes(response.content)
