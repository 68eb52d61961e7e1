// The search of the operator table.

// A number matches only a whole number: "4" finds neither 40 nor 64.
function wordPattern(word) {
  if (word === "attention") return "(?:attention|attn)"; // Most decoders shorten it in their modules' names.
  const literal = word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  return `${/^\d/.test(word) ? "(?:^|\\D)" : ""}${literal}${/\d$/.test(word) ? "(?!\\d)" : ""}`;
}

// Return a test of whether an operator matches every word of a query.
// A number after the name of numbered modules is that module's: "layer 40" finds `layers.40`, and no shape or line.
function searchFor(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const tests = [];
  for (let index = 0; index < words.length; index++) {
    const [word, next] = [words[index], words[index + 1] ?? ""];
    const numbered = (number) => new RegExp(`${wordPattern(word.replace(/\.$/, ""))}[a-z_]*\\.${number}(?!\\w)`, "i");
    const anyNumber = numbered("\\d+");
    const namesLayers = /^\d+$/.test(next) && state.ops.some((op) => anyNumber.test(op.module)) && !state.ops.some((op) => op.name === word);
    if (namesLayers) {
      const pattern = numbered(next);
      tests.push((op) => pattern.test(op.module));
      index++;
    } else {
      const pattern = new RegExp(wordPattern(word), "i");
      // A folded name such as `layer.*` is found when it is typed, but the numbers in `{2,4}` belong to other layers.
      const folded = (op) => (/[*{]/.test(word) ? state.program.groups[op.group].module : "");
      tests.push((op) => pattern.test([op.op, op.name, op.module, folded(op), op.shapes, op.source, op.step_part].join(" ")));
    }
  }
  return (op) => tests.every((test) => test(op));
}
