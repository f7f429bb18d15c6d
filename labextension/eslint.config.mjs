import typescript from 'typescript-eslint';

export default typescript.config(typescript.configs.recommendedTypeChecked, {
  languageOptions: { parserOptions: { projectService: true } },
  rules: {
    eqeqeq: 'error',
    'no-restricted-syntax': [
      'error',
      {
        selector: '[name=/^(innerHTML|dangerouslySetInnerHTML)$/]',
        message: 'Names are text, and must stay text.',
      },
    ],
  },
});
