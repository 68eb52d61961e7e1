views.push({
  draw() {},

  mark() {
    const op = state.selected;
    $("#detail").hidden = !op;
    if (!op) return;
    const group = state.program.groups[op.group];
    const fusion = op.fusion ? element("span", "badge", op.fusion) : "";
    $("#detail h3").replaceChildren(dot(op.verdict), `${op.op} `, element("span", "path", moduleName(op.module)), " ", fusion);
    $("#detail .why").textContent = op.why;
    $("#zoom").hidden = op.first_start_ns === null || $("#timeline").hidden;
    const place = [op.step_part, state.program.stages > 1 && `stage ${op.stage}`];
    const facts = [
      ...JSON.parse(op.arithmetic),
      ["Time", op.own_time + (group.count > 1 ? `; ${group.time} for all ${group.count} like it` : "")],
      ["Limiter", op.limiter],
      ["Part of", place.filter(Boolean).join(", ")],
      ["Kernel", op.fusion ? "" : fusionOf(op)],
      ["Type", op.dtype],
      ["Shapes", op.shapes],
      ["Runs", op.runs > 1 && `${op.runs} with these shapes; every figure covers them all`],
      ["Source", op.source],
    ];
    const known = facts.filter(([, value]) => value);
    $("#detail dl").replaceChildren(...known.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
  },
});

$("#close").addEventListener("click", () => select(null));
$("#zoom").addEventListener("click", () => timeline.show(state.selected));
document.addEventListener("keydown", (event) => event.key === "Escape" && select(null));
