"""Alert destinations: a webhook, and the services that Apprise supports. Only environment variables configure them.

An address may contain a password or a token, so it is never stored, logged or included in a message.
"""

import hashlib
import http.client
import json
import logging
import os
import re
import threading
import urllib.error
import urllib.parse
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from icu_fairness.storage.outbox import Alert, Recipient

WEBHOOK_VARIABLE, APPRISE_VARIABLE = "ICU_FAIRNESS_WEBHOOK", "ICU_FAIRNESS_ALERTS"
_TIMEOUT_SECONDS = 5
_ADDRESS_SEPARATOR = re.compile(r",?\s+|,(?=\w+://)")  # any other comma is part of an address, as in a recipient list
_TITLES = {"breach": "Fairness audit: a new breach", "failed_run": "Fairness audit: a run failed"}
_WORD_JOINER = "\N{WORD JOINER}"
_MARKUP_REPLACEMENTS = str.maketrans(
    {"<": "\N{FULLWIDTH LESS-THAN SIGN}", ">": "\N{FULLWIDTH GREATER-THAN SIGN}", "&": "\N{FULLWIDTH AMPERSAND}"}
    | dict.fromkeys("_*`~\\", " ")
)
_ADDRESS_LEAKING_LOGGERS = ("apprise", "urllib3", "requests_oauthlib", "oauthlib")
_logging_lock = threading.RLock()


@dataclass(frozen=True)
class Destination(ABC):
    variable: str
    label: str
    address: str = field(repr=False)

    @cached_property
    def recipient(self) -> Recipient:
        # A slow, 4-byte digest distinguishes a few addresses, but is of no use in brute-forcing a password.
        digest = hashlib.scrypt(os.fsencode(self.address), salt=b"icu-fairness", n=2**14, r=8, p=1, dklen=4)
        return Recipient(self.variable, digest.hex(), self.label)

    @abstractmethod
    def validate_address(self) -> str | None:
        """Return an error message if the address is malformed, and otherwise None. Make no connection."""

    @abstractmethod
    def send_alert(self, alert: Alert) -> str | None:
        """Send `alert` to a validated address. Return an error message, or None if it was accepted."""


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Rejects redirects. urllib would follow one with a GET without the body, and report success."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class _Webhook(Destination):
    def validate_address(self) -> str | None:
        try:
            parts = urllib.parse.urlsplit(self.address)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        except ValueError:
            is_valid = False
        if is_valid and re.fullmatch("[!-~]+", self.address):
            return None
        return "It is not a web address. Write it as https://HOST/PATH, in ASCII, with no spaces and no user name."

    def send_alert(self, alert: Alert) -> str | None:
        # Chat services interpret &, < and > as markup, such as a mention of a whole channel.
        text = (
            _format_bands_as_words(_escape_mentions_and_links(alert.text))
            .replace("&", "&amp;")
            .replace("<", "&lt;")
            .replace(">", "&gt;")
        )
        body = json.dumps({"event": alert.event, "text": text}).encode()
        request = urllib.request.Request(self.address, body, {"Content-Type": "application/json"})
        try:
            urllib.request.build_opener(_NoRedirectHandler).open(request, timeout=_TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError as response:
            response.close()
            if response.code < http.HTTPStatus.BAD_REQUEST:
                return f"It answered with a redirect ({response.code}), which is not followed. Give the final address."
            return f"It answered with the status {response.code}. If that persists, check the address and the service."
        except (OSError, ValueError, http.client.HTTPException):
            return "It could not be reached. Check the address, the network and the server's certificate."
        return None


class _AppriseService(Destination):
    def validate_address(self) -> str | None:
        if self._service is None:
            return "It is not an address that Apprise can use. Compare it with the forms in docs/operations.md."
        return None

    def send_alert(self, alert: Alert) -> str | None:
        import apprise

        sender = apprise.Apprise(self._service, asset=self._service.asset)
        text, body_format = _format_bands_as_words(_escape_mentions_and_links(alert.text)), apprise.NotifyFormat.TEXT
        if self._service.notify_format == apprise.NotifyFormat.MARKDOWN:
            # Apprise would escape plain text with backslashes and entities, which Teams and Google Chat display.
            text, body_format = text.translate(_MARKUP_REPLACEMENTS), apprise.NotifyFormat.MARKDOWN
        if sender.notify(text, _TITLES[alert.event], body_format=body_format):
            return None
        return "It could not be reached, or refused the alert. Check the address, its password and the network."

    @cached_property
    def _service(self) -> Any:
        import apprise  # slow to import, and most studies never need it

        settings = apprise.AppriseAsset(
            http_redirects=False,
            image_url_mask="",  # otherwise each recipient's client would fetch an image from GitHub
            image_url_logo="",
            service_timeout=0,  # an abandoned request may still arrive; each socket has its own timeout
        )
        with suppress_address_logging():
            return apprise.Apprise.instantiate(self.address, asset=settings)


def load_destinations() -> list[Destination]:
    """Return the destinations that the environment variables configure, including malformed ones."""
    destinations: list[Destination] = []
    if webhook_address := os.environ.get(WEBHOOK_VARIABLE, "").strip():
        destinations.append(_Webhook(WEBHOOK_VARIABLE, WEBHOOK_VARIABLE, webhook_address))
    addresses = dict.fromkeys(filter(None, _ADDRESS_SEPARATOR.split(os.environ.get(APPRISE_VARIABLE, ""))))
    for address_number, address in enumerate(addresses, 1):
        destinations.append(_AppriseService(APPRISE_VARIABLE, f"{APPRISE_VARIABLE}, address {address_number}", address))
    return destinations


@contextmanager
def suppress_address_logging() -> Iterator[None]:
    """Disable the loggers of libraries that log addresses, for the duration of the block."""
    with _logging_lock:
        levels = {logger: logger.level for logger in map(logging.getLogger, _ADDRESS_LEAKING_LOGGERS)}
        for logger in levels:
            logger.setLevel(logging.CRITICAL + 1)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


def _format_bands_as_words(text: str) -> str:
    """Rewrite a band such as "<60", whose sign would otherwise be escaped."""
    return re.sub(r"<(?=-?\d)", "under ", text)


def _escape_mentions_and_links(text: str) -> str:
    """Replace control characters with spaces, and insert a word joiner into each mention and Markdown link.

    No escape syntax disables mentions and links in every service.
    """
    single_line = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)
    return single_line.replace("@", f"@{_WORD_JOINER}").replace("](", f"]{_WORD_JOINER}(")
