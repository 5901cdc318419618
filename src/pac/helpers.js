// The functions that a script may call. Where Netscape's specification and the browsers differ,
// these follow the browsers, since scripts are tested there. `native` is in helpers.rs.
//
// For an unknown name, `dnsResolve` gives null and `dnsResolveEx` gives "". `isInNet` looks a name
// up, while `isInNetEx` takes only addresses. `sortIpAddressList` gives false for a list that is
// malformed or over 64 KiB. `timeRange(22, 0, 6, 0)` wraps around midnight, but as in browsers,
// `timeRange(22, 6)` does not.
(native => {
  const DAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"];
  const MONTHS = "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC".split(" ");

  function addresses(host) {
    const found = typeof host === "string" ? native.resolve(host) : [];
    // No answer means that this run is being stopped. The script could catch an exception, so wait
    // for the engine's interrupt, which it cannot.
    while (!found);
    return found;
  }

  const isV4 = address => !address.includes(":");

  // The time now, and the arguments without a final "GMT".
  function clock(args) {
    const date = new Date();
    const gmt = args.at(-1) === "GMT";
    const get = field => date[(gmt ? "getUTC" : "get") + field]();
    return [get, gmt ? args.slice(0, -1) : args];
  }

  // Both ends count. A range that ends before it starts wraps around.
  const within = (now, from, to) =>
    from <= to ? from <= now && now <= to : from > to && (now >= from || now <= to);

  // One argument of dateRange. The weights turn a date into a number that sorts.
  function datePart(argument, get) {
    const number = parseInt(argument);
    if (number < 32) return { weight: 1, value: number, now: get("Date") };
    if (number >= 32) return { weight: 512, value: number, now: get("FullYear") };
    const month = MONTHS.indexOf(argument);
    return { weight: 32, value: month < 0 ? NaN : month, now: get("Month") };
  }

  Object.assign(globalThis, {
    isPlainHostName: host => !/[.:]/.test(host),
    dnsDomainIs: (host, domain) => host.endsWith(domain),
    localHostOrDomainIs: (host, full) => host == full || full.startsWith(host + "."),
    dnsDomainLevels: host => host.split(".").length - 1,

    // Browsers make a regular expression of the pattern, so `(a|b)` and `[0-9]` work in it.
    shExpMatch: (text, pattern) =>
      native.matchStars(text, pattern) ??
      new RegExp(`^${pattern.replace(/[.*?]/g, c => ({ ".": "\\.", "*": ".*", "?": "." })[c])}$`)
        .test(text),

    dnsResolve: host => addresses(host).find(isV4) ?? null,
    dnsResolveEx: host => addresses(host).join(";"),
    isResolvable: host => dnsResolve(host) != null,
    isResolvableEx: host => Boolean(dnsResolveEx(host)),
    myIpAddress() {
      const own = native.ownAddresses();
      return own.find(isV4) ?? own[0] ?? "127.0.0.1";
    },
    myIpAddressEx: () => native.ownAddresses().join(";"),

    isValidIpAddress: text => native.dottedQuad(text) !== undefined,
    convert_addr: text => text.split(".", 4).reduce((sum, n, i) => sum | (n & 255) << 24 - 8 * i, 0),
    isInNet(host, network, mask) {
      const [wanted, bits] = [native.dottedQuad(network), native.dottedQuad(mask)];
      if (wanted === undefined || bits === undefined) return false;
      const address = native.dottedQuad(host) ?? native.dottedQuad(dnsResolve(host));
      return address !== undefined && ((address ^ wanted) & bits) === 0;
    },
    isInNetEx: (list, prefix) => native.isInNetEx(list, prefix),
    sortIpAddressList: list => native.sortAddresses(list) ?? false,
    getClientVersion: () => "1.0",
    alert: text => native.alert(text),

    weekdayRange(...all) {
      const [get, [first, last = first]] = clock(all);
      const [from, to] = [DAYS.indexOf(first), DAYS.indexOf(last)];
      return from >= 0 && to >= 0 && within(get("Day"), from, to);
    },

    dateRange(...all) {
      const [get, args] = clock(all);
      const parts = args.map(argument => datePart(argument, get));
      // The second date starts where a kind of field repeats.
      const split = parts.findIndex((a, i) => parts.slice(0, i).some(b => a.weight === b.weight));
      const [from, to] = split < 0 ? [parts, parts] : [parts.slice(0, split), parts.slice(split)];
      const sum = (date, key) => date.reduce((sum, part) => sum + part.weight * part[key], 0);
      return parts.length > 0 && within(sum(from, "now"), sum(from, "value"), sum(to, "value"));
    },

    timeRange(...all) {
      const [get, args] = clock(all);
      const [hour, minute] = [get("Hours"), get("Minutes")];
      const at = (...fields) => fields.reduce((sum, field) => sum * 60 + Number(field), 0);
      const covers = (...now) =>
        within(at(...now), at(...args.slice(0, now.length)), at(...args.slice(now.length)));
      switch (args.length) {
        case 0: return false;
        case 1: return hour == args[0];
        case 2: return args[0] <= hour && hour <= args[1];
        case 4: return covers(hour, minute);
        case 6: return covers(hour, minute, get("Seconds"));
        default: throw new TypeError("timeRange takes 1, 2, 4 or 6 numbers");
      }
    },
  });
})
