"""The TLS settings of a sink."""

import ssl

from cisa import config
from cisa.errors import CisaError


def create_tls_context(options: config.Sink) -> ssl.SSLContext:
    """Create a client context that verifies the server. An error names the key of the unusable file."""
    try:
        context = ssl.create_default_context(cafile=options.ca_file)
    except OSError as error:
        raise CisaError(f"ca_file: {error.strerror or error}") from None
    if options.cert_file:
        try:
            # Without a password, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(options.cert_file, options.key_file, password="")
        except OSError as error:
            raise CisaError(f"cert_file: cannot load it and its key: {error.strerror or error}") from None
    return context
