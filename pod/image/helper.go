package image

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"time"
)

const helperTimeout = 30 * time.Second

// These are from the protocol of Docker's credential helpers.
const (
	helperPrefix = "docker-credential-"
	// helperNotFound is what a helper prints, as it fails, if it has no login for the server.
	helperNotFound = "credentials not found in native keychain"
	// helperTokenUser is the user name that says that the secret is an identity token.
	helperTokenUser = "<token>"
	// dockerHubServer is the address under which docker login stores Docker Hub's login.
	dockerHubServer = "https://index.docker.io/v1/"
)

// helperConfig is the part of a config.json that names credential helpers.
type helperConfig struct {
	// ByRegistry wins over Default. An empty name there means no helper.
	ByRegistry map[string]string `json:"credHelpers"`
	Default    string            `json:"credsStore"`
}

func (c helperConfig) isEmpty() bool { return len(c.ByRegistry) == 0 && c.Default == "" }

// choose returns the helper for a repository's registry. As with Docker, keys have no globs.
func (c helperConfig) choose(repository string) (h helper, found bool) {
	registry, _, _ := strings.Cut(repository, "/")
	h = helper{name: c.Default, registry: registry, timeout: helperTimeout}
	for _, key := range slices.Sorted(maps.Keys(c.ByRegistry)) {
		if parseKey(key) == parsePattern(registry) {
			h.name = c.ByRegistry[key]
			break
		}
	}
	return h, h.name != ""
}

// helper is a question to a Docker credential helper.
type helper struct {
	name, registry string
	timeout        time.Duration
}

func (h helper) server() string {
	if h.registry == "docker.io" {
		return dockerHubServer
	}
	return h.registry
}

// keyring returns the helper's login for the registry, or nothing if it has none.
func (h helper) keyring(ctx context.Context) (keyring, error) {
	c, err := h.ask(ctx)
	if err != nil {
		return nil, fmt.Errorf("credential helper %q, asked to get %s: %w", helperPrefix+h.name, h.server(), err)
	}
	if c == (credential{}) {
		return nil, nil
	}
	return keyring{{parsePattern(h.registry), c}}, nil
}

// ask runs the program. Its errors quote neither of its outputs, because there is no
// telling what in them is secret.
func (h helper) ask(ctx context.Context) (credential, error) {
	if strings.ContainsAny(h.name, `/\`) {
		return credential{}, errors.New("it must be named as a program in PATH, not by a path")
	}
	ctx, cancel := context.WithTimeout(ctx, h.timeout)
	defer cancel()
	var stdout limitedBuffer
	cmd := command(ctx, helperPrefix+h.name, "get")
	cmd.Stdin, cmd.Stdout = strings.NewReader(h.server()), &stdout
	switch err := cmd.Run(); {
	case stdout.overflowed:
		return credential{}, fmt.Errorf("it printed more than %d bytes", maxPluginOutput)
	case string(bytes.TrimSpace(stdout.data)) == helperNotFound:
		return credential{}, nil
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		return credential{}, cmp.Or(ctx.Err(), err)
	}

	var answer struct{ Username, Secret string }
	if err := json.Unmarshal(stdout.data, &answer); err != nil {
		return credential{}, fmt.Errorf("its answer: %w", discreetJSONError(err))
	}
	if answer.Username == helperTokenUser {
		return credential{identityToken: answer.Secret}, nil
	}
	return credential{username: answer.Username, password: answer.Secret}, nil
}
