package image

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	configv1 "k8s.io/kubelet/config/v1"
	"sigs.k8s.io/yaml"
)

const (
	configGroup = "kubelet.config.k8s.io"
	pluginGroup = "credentialprovider.kubelet.k8s.io"
)

// knownVersion reports whether apiVersion is of the group, in one of the versions
// that the kubelet takes. The older ones are subsets of v1.
func knownVersion(apiVersion, group string) bool {
	version, ok := strings.CutPrefix(apiVersion, group+"/")
	return ok && slices.Contains([]string{"v1", "v1beta1", "v1alpha1"}, version)
}

// loadPlugins reads a CredentialProviderConfig, or a directory of them in lexical
// order. It reports all that is wrong at once.
func loadPlugins(configPath, binDir string, accounts corev1.ServiceAccountsGetter) ([]*plugin, error) {
	if configPath == "" {
		return nil, nil
	}
	if binDir == "" {
		return nil, errors.New("ProviderConfig needs ProviderBinDir")
	}
	binDir, err := filepath.Abs(binDir)
	if err != nil {
		return nil, err
	}
	files, err := configFiles(configPath)
	if err != nil {
		return nil, fmt.Errorf("credential provider config: %w", err)
	}
	var (
		plugins []*plugin
		errs    []error
	)
	for _, file := range files {
		providers, err := readProviders(file)
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", file, err))
		}
		for i, provider := range providers {
			p := newPlugin(provider, filepath.Join(binDir, provider.Name), accounts)
			faults := p.validate()
			if slices.ContainsFunc(plugins, func(other *plugin) bool { return other.Name == p.Name }) {
				faults = append(faults, fmt.Sprintf("name: %q is used twice", p.Name))
			}
			for _, fault := range faults {
				errs = append(errs, fmt.Errorf("%s: providers[%d].%s", file, i, fault))
			}
			plugins = append(plugins, p)
		}
	}
	return plugins, errors.Join(errs...)
}

func configFiles(configPath string) ([]string, error) {
	if info, err := os.Stat(configPath); err != nil || !info.IsDir() {
		return []string{configPath}, err
	}
	entries, err := os.ReadDir(configPath)
	if err != nil {
		return nil, err
	}
	var files []string
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains([]string{".json", ".yaml", ".yml"}, filepath.Ext(entry.Name())) {
			files = append(files, filepath.Join(configPath, entry.Name()))
		}
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("%s has no .json, .yaml or .yml file", configPath)
	}
	return files, nil
}

func readProviders(file string) ([]configv1.CredentialProvider, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	var config configv1.CredentialProviderConfig
	switch err := yaml.UnmarshalStrict(data, &config); {
	case err != nil:
		return nil, err
	case config.Kind != "CredentialProviderConfig":
		return nil, fmt.Errorf("kind: %q is not CredentialProviderConfig", config.Kind)
	case !knownVersion(config.APIVersion, configGroup):
		return nil, fmt.Errorf("apiVersion: %q is not %s/v1", config.APIVersion, configGroup)
	case len(config.Providers) == 0:
		return nil, errors.New("providers: at least one is required")
	default:
		return config.Providers, nil
	}
}

// validate returns what is wrong, each as "field: fault".
func (p *plugin) validate() []string {
	var faults []string
	if !filepath.IsLocal(p.Name) || strings.ContainsAny(p.Name, "/ ") {
		faults = append(faults, fmt.Sprintf("name: %q is not the name of a file", p.Name))
	} else if _, err := exec.LookPath(p.program); err != nil {
		faults = append(faults, fmt.Sprintf("name: %v", err))
	}
	if !knownVersion(p.APIVersion, pluginGroup) {
		faults = append(faults, fmt.Sprintf("apiVersion: %q is not %s/v1", p.APIVersion, pluginGroup))
	}
	if len(p.MatchImages) == 0 {
		faults = append(faults, "matchImages: at least one is required")
	}
	for i, match := range p.MatchImages {
		host := parsePattern(match).host
		if _, err := path.Match(host, ""); err != nil || host == "" {
			faults = append(faults, fmt.Sprintf("matchImages[%d]: %q is not a pattern such as *.example.com:5000/team", i, match))
		}
	}
	if p.DefaultCacheDuration == nil || p.DefaultCacheDuration.Duration < 0 {
		faults = append(faults, "defaultCacheDuration: a duration of 0 or more is required")
	}
	if p.TokenAttributes != nil {
		faults = append(faults, p.validateTokenAttributes()...)
	}
	return faults
}

func (p *plugin) validateTokenAttributes() []string {
	var faults []string
	attributes := p.TokenAttributes
	if p.APIVersion != pluginGroup+"/v1" {
		faults = append(faults, "tokenAttributes: they need apiVersion "+pluginGroup+"/v1")
	}
	if attributes.ServiceAccountTokenAudience == "" {
		faults = append(faults, "tokenAttributes.serviceAccountTokenAudience: it is required")
	}
	if t := attributes.CacheType; t != configv1.TokenServiceAccountTokenCacheType && t != configv1.ServiceAccountServiceAccountTokenCacheType {
		faults = append(faults, fmt.Sprintf("tokenAttributes.cacheType: %q is not Token or ServiceAccount", t))
	}
	if attributes.RequireServiceAccount == nil {
		faults = append(faults, "tokenAttributes.requireServiceAccount: it is required")
	} else if !*attributes.RequireServiceAccount && len(attributes.RequiredServiceAccountAnnotationKeys) > 0 {
		faults = append(faults, "tokenAttributes.requiredServiceAccountAnnotationKeys: they need requireServiceAccount")
	}
	return faults
}
