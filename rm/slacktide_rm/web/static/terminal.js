// Plays output as a terminal would, so that a progress bar takes one line. Colours are dropped.

// A control sequence, a character that moves the cursor, or a run of others.
const TOKENS = /\x1b\[([0-9;?]*)([A-Za-z])|[\r\n\b\x1b]|[^\r\n\b\x1b]+/g;
const UNFINISHED = /\x1b(\[[0-9;?]{0,40})?$/;
// The cursor is moved no further than this beyond a line's text, or above the last line.
const COLUMNS = 300;
const ROWS = 100;

export class Terminal {
  // Each is an array of characters.
  lines = [[]];
  row = 0;
  column = 0;
  unfinished = "";

  write(piece) {
    const text = this.unfinished + piece;
    this.unfinished = text.slice(-50).match(UNFINISHED)?.[0] ?? "";
    for (const [token, numbers, command] of text.slice(0, text.length - this.unfinished.length).matchAll(TOKENS)) {
      if (command) this.obey(command, Number.parseInt(numbers, 10) || 0);
      else if (token === "\r") this.column = 0;
      else if (token === "\b") this.column = Math.max(this.column - 1, 0);
      else if (token === "\n") this.newLine();
      else this.print(token);
    }
  }

  print(text) {
    const line = this.lines[this.row];
    while (line.length < this.column) line.push(" ");
    for (const character of text) line[this.column++] = character;
  }

  newLine() {
    this.column = 0;
    this.lines[++this.row] ??= [];
  }

  // Those that would clear the screen are passed over, since a log is for looking back.
  obey(command, number) {
    const { lines } = this;
    const steps = number || 1;
    if ("AF".includes(command)) this.row = Math.max(this.row - steps, lines.length - ROWS, 0);
    if ("BE".includes(command)) this.row = Math.min(this.row + steps, lines.length - 1);
    if ("EF".includes(command)) this.column = 0;
    if (command === "C") this.column += steps;
    if (command === "D") this.column = Math.max(this.column - steps, 0);
    if (command === "G") this.column = steps - 1;
    const line = lines[this.row];
    this.column = Math.min(this.column, Math.max(line.length, COLUMNS));
    if (command === "K" && number === 1) line.fill(" ", 0, Math.min(this.column + 1, COLUMNS));
    else if (command === "K") line.length = number ? 0 : Math.min(line.length, this.column);
    if (command === "J" && !number) {
      line.length = Math.min(line.length, this.column);
      lines.length = this.row + 1;
    }
  }

  // Drops the oldest of the text, down to this many characters. Returns what it dropped.
  keep(most) {
    let excess = this.lines.reduce((all, line) => all + line.length + 1, -most);
    let count = 0;
    while (excess > 0 && count < this.row) excess -= this.lines[count++].length + 1;
    let dropped = this.lines.splice(0, count).map((line) => `${line.join("")}\n`).join("");
    this.row -= count;
    if (excess > 0) {
      const start = this.lines[0].splice(0, excess);
      this.column = Math.max(this.column - start.length, 0);
      dropped += start.join("");
    }
    return dropped;
  }

  get text() {
    return this.lines.map((line) => line.join("")).join("\n");
  }
}
