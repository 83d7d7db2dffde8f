package image

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	configv1 "k8s.io/kubelet/config/v1"
	providerv1 "k8s.io/kubelet/pkg/apis/credentialprovider/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/observe"
	"github.com/nodekit/nodekit/internal/redact"
	"github.com/nodekit/nodekit/internal/wallclock"
)

const (
	pluginTimeout = time.Minute
	// maxPluginOutput bounds what is kept of each of a plugin's outputs.
	maxPluginOutput = 1 << 20
	// maxPluginComplaint bounds what is logged of its standard error.
	maxPluginComplaint = 1 << 10
)

// plugin runs one credential provider, and caches its answers.
type plugin struct {
	configv1.CredentialProvider
	program  string
	accounts corev1.ServiceAccountsGetter

	mu    sync.Mutex
	cache map[cacheKey]cachedKeyring
	// running has a channel for each question under way, closed at its end.
	running map[cacheKey]chan struct{}
}

type cacheKey struct {
	// scope is a repository, a registry, or "" for all.
	scope     string
	scopeType providerv1.PluginCacheKeyType
	// account tells apart the service accounts on whose behalf the plugin was asked.
	account string
}

type cachedKeyring struct {
	keyring  keyring
	fetched  wallclock.Instant
	lifetime time.Duration
}

func newPlugin(config configv1.CredentialProvider, program string, accounts corev1.ServiceAccountsGetter) *plugin {
	return &plugin{
		CredentialProvider: config, program: program, accounts: accounts,
		cache: map[cacheKey]cachedKeyring{}, running: map[cacheKey]chan struct{}{},
	}
}

func (p *plugin) matches(repository string) bool {
	return slices.ContainsFunc(p.MatchImages, func(match string) bool { return parsePattern(match).matches(repository) })
}

// keyring returns the plugin's credentials, or none if the repository or the pod
// is not its concern. The pod may be nil.
func (p *plugin) keyring(ctx context.Context, pod *v1.Pod, repository string) (keyring, error) {
	if !p.matches(repository) {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	who, applies, err := p.identify(ctx, pod)
	var ring keyring
	if applies {
		ring, err = p.cachedOrFresh(ctx, who, repository)
	}
	if err != nil {
		return nil, fmt.Errorf("credential provider %s: %w", p.Name, err)
	}
	return ring, nil
}

func (p *plugin) cachedOrFresh(ctx context.Context, who identity, repository string) (keyring, error) {
	registry, _, _ := strings.Cut(repository, "/")
	account := who.cacheKey()
	keys := []cacheKey{
		{repository, providerv1.ImagePluginCacheKeyType, account},
		{registry, providerv1.RegistryPluginCacheKeyType, account},
		{"", providerv1.GlobalPluginCacheKeyType, account},
	}
	// Pods that start together ask together, and the first answer may serve them all.
	if done := p.lead(ctx, keys[0]); done != nil {
		defer done()
	}
	if ring, ok := p.cached(ctx, keys); ok {
		return ring, nil
	}

	var response *providerv1.CredentialProviderResponse
	op := nodekit.Operation{Kind: nodekit.OperationImage, Name: "GetCredentials", Subject: p.Name, Provider: p.Name}
	err := observe.Nested(ctx, op, func(ctx context.Context) (err error) {
		response, err = p.ask(ctx, who, repository)
		return err
	})
	if err != nil {
		return nil, err
	}
	scope := slices.IndexFunc(keys, func(key cacheKey) bool { return key.scopeType == response.CacheKeyType })
	if scope < 0 {
		return nil, errors.New("its cacheKeyType is not Image, Registry or Global")
	}
	var ring keyring
	for _, key := range slices.Sorted(maps.Keys(response.Auth)) {
		auth := response.Auth[key]
		ring = append(ring, keyringEntry{parseKey(key), credential{username: auth.Username, password: auth.Password, owner: who.owner()}})
	}
	// Each question has a new token, so what holds for one token is of no further use.
	perToken := who.account != nil && p.TokenAttributes.CacheType == configv1.TokenServiceAccountTokenCacheType
	if lifetime := cmp.Or(response.CacheDuration, p.DefaultCacheDuration).Duration; lifetime > 0 && !perToken {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.cache[keys[scope]] = cachedKeyring{ring, wallclock.Now(ctx), lifetime}
	}
	return ring, nil
}

// lead returns a function to call when the question is answered. If the same one
// is under way already, it waits for that and returns nil.
func (p *plugin) lead(ctx context.Context, question cacheKey) (done func()) {
	p.mu.Lock()
	if answered, ok := p.running[question]; ok {
		p.mu.Unlock()
		select {
		case <-answered:
		case <-ctx.Done():
		}
		return nil
	}
	defer p.mu.Unlock()
	answered := make(chan struct{})
	p.running[question] = answered
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.running, question)
		close(answered)
	}
}

func (p *plugin) cached(ctx context.Context, keys []cacheKey) (keyring, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.cache, func(_ cacheKey, entry cachedKeyring) bool { return entry.fetched.Age(ctx) >= entry.lifetime })
	for _, key := range keys {
		if entry, ok := p.cache[key]; ok {
			return entry.keyring, true
		}
	}
	return nil, false
}

// ask runs the program. Its errors quote nothing of the standard output, which is
// where credentials go.
func (p *plugin) ask(ctx context.Context, who identity, repository string) (*providerv1.CredentialProviderResponse, error) {
	token, err := p.token(ctx, who)
	if err != nil {
		return nil, err
	}
	request, err := json.Marshal(providerv1.CredentialProviderRequest{
		TypeMeta: metav1.TypeMeta{APIVersion: p.APIVersion, Kind: "CredentialProviderRequest"},
		Image:    repository, ServiceAccountToken: token, ServiceAccountAnnotations: who.annotations,
	})
	if err != nil {
		return nil, err
	}
	var stdout, stderr limitedBuffer
	cmd := command(ctx, p.program, p.Args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(append(request, '\n')), &stdout, &stderr
	cmd.Env = os.Environ()
	secrets := []string{token}
	for _, variable := range p.Env {
		cmd.Env = append(cmd.Env, variable.Name+"="+variable.Value)
		secrets = append(secrets, variable.Value)
	}
	switch err := cmd.Run(); {
	case stdout.overflowed || stderr.overflowed:
		return nil, fmt.Errorf("it printed more than %d bytes", maxPluginOutput)
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		complaint := redact.Secrets(string(stderr.data), minRedacted, secrets...)
		return nil, fmt.Errorf("%w: %q", cmp.Or(ctx.Err(), err), complaint[:min(len(complaint), maxPluginComplaint)])
	}

	var response providerv1.CredentialProviderResponse
	if err := json.Unmarshal(stdout.data, &response); err != nil {
		return nil, fmt.Errorf("its response: %w", discreetJSONError(err))
	}
	if response.APIVersion != p.APIVersion || response.Kind != "CredentialProviderResponse" {
		return nil, fmt.Errorf("its response is not a CredentialProviderResponse of %s", p.APIVersion)
	}
	for _, auth := range response.Auth {
		if token != "" && auth.Password == token && p.TokenAttributes.CacheType != configv1.TokenServiceAccountTokenCacheType {
			return nil, errors.New("it returned one pod's token as a password, which needs tokenAttributes.cacheType Token")
		}
	}
	return &response, nil
}

// limitedBuffer fails a write that would take it past maxPluginOutput.
type limitedBuffer struct {
	data       []byte
	overflowed bool
}

func (b *limitedBuffer) Write(data []byte) (int, error) {
	if len(b.data)+len(data) > maxPluginOutput {
		b.overflowed = true
		return 0, bytes.ErrTooLarge
	}
	b.data = append(b.data, data...)
	return len(data), nil
}
