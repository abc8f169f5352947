// The incident search of a report. The grammar and each incident's keys, words, statuses and sort ranks are
// exported by the console's search, so this only turns a term into keys, as search_keys.py does.
"use strict";

const searchData = JSON.parse(document.getElementById("search-data").textContent);

function matchPattern(name, text) {
  return new RegExp(searchData.patterns[name]).exec(text);
}

// Return the hexadecimal digits of an address, or null if `text` is not one.
function parseAddress(text) {
  if (/^((0|[1-9]\d{0,2})\.){3}(0|[1-9]\d{0,2})$/.test(text)) {
    const octets = text.split(".").map(Number);
    if (octets.some((octet) => octet > 255)) return null;
    return octets.map((octet) => octet.toString(16).padStart(2, "0")).join("");
  }
  const host = /^[0-9a-f:.]+$/.test(text) && URL.parse(`http://[${text}]/`)?.hostname;
  if (!host) return null;
  const [head, tail = ""] = host.slice(1, -1).split("::")
    .map((part) => part.split(":").filter(Boolean).map((group) => group.padStart(4, "0")).join(""));
  return head + tail.padStart(32 - head.length, "0");
}

// Return the keys of the aligned blocks of an address or a prefix, without a role, or null if it is neither.
function parseNetwork(text) {
  const [, address, length] = /^([^/]*)(?:\/(\d+))?$/.exec(text) ?? [];
  const digits = parseAddress(address ?? "");
  const prefixLength = Number(length ?? 4 * digits?.length);
  if (!digits || prefixLength > 4 * digits.length) return null;
  const stem = (digits.length === 8 ? "4" : "6") + digits.slice(0, prefixLength >> 2);
  if (prefixLength % 4 === 0) return [stem];
  const blockCount = 16 >> prefixLength % 4;
  const firstDigit = parseInt(digits[prefixLength >> 2], 16) & -blockCount;
  return Array.from({ length: blockCount }, (_, index) => stem + (firstDigit + index).toString(16));
}

// Return lists of keys, each of which must overlap an incident's keys. There is none for a plain word.
function parseTerm(term) {
  const [, qualifier = "", text] = matchPattern("qualifier", term);
  const endpoint = matchPattern("endpoint", text);
  const blocks = parseNetwork(endpoint ? endpoint[1] ?? endpoint[2] : matchPattern("portless", text)?.[1] ?? text);
  const queries = blocks ? [[...searchData.roles[qualifier]].flatMap((role) => blocks.map((block) => role + block))] : [];
  const service = matchPattern("service", blocks ? endpoint?.[3] ?? "" : term);
  if (service && service[1] < 1 << 16) {
    const value = (searchData.protocols[service[2]] << 16) | service[1];
    queries.push([searchData.serviceRole + value.toString(16).padStart(6, "0")]);
  }
  return queries;
}

// Return an RFC 3339 time in microseconds, or null if `text` is empty. Without a zone it is in UTC.
function parseTime(name, text) {
  if (!text) return null;
  const pattern = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d)(?::(\d\d)(?::(\d\d)(?:\.(\d+))?)?)?(Z|[+-]\d\d:\d\d)?)?$/;
  const [, date, hour = "00", minute = "00", second = "00", fraction = "", zone = "Z"] = pattern.exec(text.toUpperCase()) ?? [];
  const milliseconds = Date.parse(`${date}T${hour}:${minute}:${second}${zone}`);
  if (!date || Number.isNaN(milliseconds) || new Date(date).toISOString().slice(0, 10) !== date) {
    throw new RangeError(`${name}: must be a time like 2026-01-31T23:00:00Z, got '${text}'`);
  }
  return 1000 * milliseconds + Number(fraction.padEnd(6, "0").slice(0, 6));
}

function buildTermPredicate(term) {
  const queries = parseTerm(term);
  if (!queries.length) return (incident) => incident.words.includes(term);
  const overlaps = (key, blocks) => key && blocks.some((block) => key.startsWith(block) || block.startsWith(key));
  return (incident) => queries.every((blocks) => incident.keys.split(" ").some((key) => overlaps(key, blocks)));
}

// Return the sorted ids that match `query`, which has the parameters of the API. Throw a RangeError if it is invalid.
function findIncidents(query) {
  const getText = (name) => query.get(name)?.trim() ?? "";
  const foldedText = getText("q").replaceAll("[.]", ".").toUpperCase().toLowerCase().replaceAll("ς", "σ");
  const terms = foldedText.split(/\s+/).filter(Boolean);
  if (terms.length > searchData.maxWords) {
    throw new RangeError(`q: must have at most ${searchData.maxWords} words, got ${terms.length}`);
  }
  const since = parseTime("since", getText("since")) ?? -Infinity;
  const until = parseTime("until", getText("until")) ?? Infinity;
  if (until < since) throw new RangeError(`until: must not be before since, got '${getText("until")}'`);
  const predicates = [
    ...["severity", "class"].filter(getText).map((name) => (incident) => incident[name] === getText(name)),
    (incident) => !getText("status") || incident.statuses.includes(getText("status")),
    (incident) => incident.last_seen >= since && incident.first_seen <= until,
    ...terms.map(buildTermPredicate),
  ];
  const sort = getText("sort") || "severity";
  const getRank = (incident) => incident.ranks[sort.replace("-", "")] * (sort.startsWith("-") ? -1 : 1);
  return Object.entries(searchData.incidents)
    .filter(([, incident]) => predicates.every((predicate) => predicate(incident)))
    .sort(([, first], [, second]) => getRank(first) - getRank(second))
    .map(([id]) => id);
}
