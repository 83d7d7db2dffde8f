package image

import (
	"path/filepath"
	"strings"
	"testing"
)

// A config is refused with the file's name, or has only complete plugins, from their directory.
func FuzzProviderConfig(f *testing.F) {
	for _, seed := range []string{
		providerConfig, "", "null", "\x00", "providers: [null]", "a: &a [*a]",
		providerConfig + "- null\n", providerConfig + "  tokenAttributes: {}\n",
		providerConfig + "  tokenAttributes: {serviceAccountTokenAudience: a, cacheType: Token, requireServiceAccount: true}\n",
		strings.Replace(providerConfig, "name: plugin", "name: ../bin/plugin", 1),
		strings.Replace(providerConfig, "name: plugin", "name: .", 1),
		strings.Replace(providerConfig, "*.test", "[", 1),
		strings.Replace(providerConfig, "1h", "-1h", 1),
		strings.Replace(providerConfig, "1h", "null", 1),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		dir := t.TempDir()
		program, file := writeFile(t, dir, "plugin", ""), writeFile(t, t.TempDir(), "config.yaml", content)
		plugins, err := loadPlugins(file, dir, nil)
		if err != nil {
			contains(t, err, file)
			equal(t, "the usual config is refused", content == providerConfig, false)
			return
		}
		equal(t, "plugins", len(plugins), 1)
		p := plugins[0]
		equal(t, "program", filepath.Clean(p.program), program)
		if len(p.MatchImages) == 0 || p.DefaultCacheDuration.Duration < 0 || p.TokenAttributes != nil && p.TokenAttributes.RequireServiceAccount == nil {
			t.Errorf("%+v is accepted", p.CredentialProvider)
		}
	})
}
