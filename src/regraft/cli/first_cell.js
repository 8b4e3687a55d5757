// A JupyterLab extension for `regraft open`. It runs the one cell that the command wrote, so that the graph appears.
(() => {
  const source = FIRST_CELL;
  const seen = new WeakSet();

  async function show(app, panel) {
    if (!panel?.sessionContext || !panel.content?.widgets || seen.has(panel)) return;
    seen.add(panel);
    await Promise.all([panel.context.ready, panel.sessionContext.ready, panel.revealed]);
    const isOurs = () => panel.content.widgets[0]?.model.sharedModel.getSource() === source;
    const kernel = panel.sessionContext.session?.kernel;
    if (!kernel || !isOurs()) return;
    // After a reload the kernel has an editor, with edits that another run would lose.
    const request = { code: "", silent: true, user_expressions: { used: "len(In) > 1" } };
    const { content } = await kernel.requestExecute(request).done;
    const isFresh = content.user_expressions?.used.data?.["text/plain"] === "False";
    if (!isFresh || !isOurs() || app.shell.currentWidget !== panel) return;
    panel.content.deselectAll();
    panel.content.activeCellIndex = 0;
    await app.commands.execute("notebook:run-cell");
  }

  function activate(app) {
    app.restored.then(() => {
      app.shell.currentChanged.connect(() => show(app, app.shell.currentWidget));
      show(app, app.shell.currentWidget);
    });
  }

  // What a bundler would make of a module that imports nothing.
  const exports = { __esModule: true, default: { id: "regraft-first-cell:run", autoStart: true, activate } };
  window._JUPYTERLAB ??= {};
  window._JUPYTERLAB["regraft-first-cell"] = { init() {}, get: async () => () => exports };
})();
