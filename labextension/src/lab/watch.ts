import type { IRenderMime, IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { Panel } from '@lumino/widgets';

const WATCH = 'application/vnd.jupyter-gpumem.watch+json';
const LAYERS = {
  'gpumem-watch-table': 'text/html',
  'gpumem-watch-live': 'application/vnd.jupyter.widget-view+json',
};
/** Ahead of the widget's own renderer, which shows an error once the kernel is gone. */
const RANK = -100;

/** The output of `%gpumem watch`: its table, until the style sheet sees the live view appear. */
class WatchOutput extends Panel implements IRenderMime.IRenderer {
  constructor(private readonly registry: IRenderMimeRegistry) {
    super();
    this.addClass('gpumem-watch');
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    [...this.widgets].forEach(widget => widget.dispose());
    for (const [name, type] of Object.entries(LAYERS)) {
      if (type in model.data && this.registry.getFactory(type)) {
        const renderer = this.registry.createRenderer(type);
        renderer.addClass(name);
        this.addWidget(renderer);
        void renderer.renderModel(model); // the widget's waits for a kernel, perhaps for ever
      }
    }
    return Promise.resolve();
  }
}

/** The registry must be the notebook's own, which knows its widget manager. */
export function renderWatchOutputs(registry: IRenderMimeRegistry): void {
  const createRenderer = (): WatchOutput => new WatchOutput(registry);
  registry.addFactory({ safe: false, mimeTypes: [WATCH], createRenderer }, RANK);
}
