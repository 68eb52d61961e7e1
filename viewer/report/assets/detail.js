views.push({
  draw() {},

  mark() {
    const op = state.selected;
    $("#detail").hidden = !op;
    if (!op) return;
    const group = state.program.groups[op.group];
    $("#detail h3").replaceChildren(element("i", `dot ${op.bound ?? "unknown"}`), `${op.op} `, element("span", "path", moduleName(op.module)));
    $("#detail .why").textContent = op.why;
    const facts = {
      "Time": op.time + (group.count > 1 ? `; ${group.time} for all ${group.count} like it` : ""),
      "Arithmetic": op.flops_text,
      "HBM traffic": op.hbm_text,
      "Data touched": op.min_text,
      "Limiter": op.limiter,
      "Fused with": fusedWith(op),
      "Shapes": op.shapes,
      "Source": op.source,
    };
    const known = Object.entries(facts).filter(([, value]) => value);
    $("#detail dl").replaceChildren(...known.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
  },
});

$("#close").addEventListener("click", () => select(null));
$("#zoom").addEventListener("click", () => timeline.zoomTo(state.selected));
document.addEventListener("keydown", (event) => event.key === "Escape" && select(null));
