"""Small helpers for assertions."""

from diag.trace.reader import read_events


def serious(recording):
    return [finding for finding in recording.findings if finding.severity != "note"]


def faults(gaps):
    """Those that diag itself caused."""
    return [gap for gap in gaps if "fault in diag" in gap or "does not fit" in gap]


def cited(finding):
    """The source text of a finding's sites."""
    return [site.source for site in finding.sites]


def events_of(recording, kind):
    return [event for event in read_events(recording.path) if isinstance(event, kind)]
