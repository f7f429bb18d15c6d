import { LabIcon } from '@jupyterlab/ui-components';

export const gpuIcon = new LabIcon({
  name: 'jupyter-gpumem:gpu',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" fill-rule="evenodd" d="M1 3h3v2h17a2 2 0 0 1 2 2v9a2 2 0
      0 1-2 2h-4v2.5H8V18H4v3H2V5H1zm3 4v9h17V7zm2 2h2v5H6zm3.5 0h2v5h-2zm7-.5a3 3 0 1 0 0 6 3 3
      0 0 0 0-6zm0 2a1 1 0 1 1 0 2 1 1 0 0 1 0-2z"/>
  </svg>`,
});
