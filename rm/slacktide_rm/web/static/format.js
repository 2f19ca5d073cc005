// Numbers and times, spelled as the command line spells them.

const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const fine = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const exact = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });
const clockOf = (options) => new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
const CLOCK = clockOf({ timeStyle: "medium" });
const MINUTES = clockOf({ timeStyle: "short" });
const DATE = clockOf({ month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

// Exact to the millicore.
export const number = (value) => exact.format(value);
const rough = (value) => (value < 10 ? fine : plain).format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
// Only a certainty is 100%.
export const percent = (share) => `${plain.format(share < 1 ? Math.min(100 * share, 99.9) : 100 * share)}%`;
export const words = (name) => name.replaceAll("_", " ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const clock = (at) => CLOCK.format(1000 * at);
export const ago = (at, now) => `${duration(Math.max(now - at, 0))} ago`;
export const date = (at) => DATE.format(1000 * at);
export const moment = (at, span) => (span < 900 ? CLOCK : span <= 86400 ? MINUTES : DATE).format(1000 * at);

export function duration(seconds) {
  const whole = Math.round(seconds);
  for (const [large, name, small, smallName] of [
    [86400, "d", 3600, "h"],
    [3600, "h", 60, "m"],
    [60, "m", 1, "s"],
  ]) {
    const rest = Math.floor((whole % large) / small);
    if (whole >= large) return `${Math.floor(whole / large)}${name}${rest ? rest + smallName : ""}`;
  }
  return `${seconds < 1 ? plain.format(seconds) : whole}s`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  return `${rough(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

// The amount, and its unit.
export function work(coreSeconds) {
  if (coreSeconds >= 3600) return [rough(coreSeconds / 3600), "core-hours"];
  if (coreSeconds >= 60) return [plain.format(coreSeconds / 60), "core-minutes"];
  return [plain.format(coreSeconds), "core-seconds"];
}
