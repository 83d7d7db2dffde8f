package image

import (
	"encoding/base64"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// credential is what a registry is shown. The zero value is anonymous.
type credential struct {
	username, password           string
	identityToken, registryToken string
}

func (c credential) authConfig() *runtimeapi.AuthConfig {
	if c == (credential{}) {
		return nil
	}
	return &runtimeapi.AuthConfig{Username: c.username, Password: c.password, IdentityToken: c.identityToken, RegistryToken: c.registryToken}
}

// redact hides c in a message, for runtimes pass on whatever a registry answers.
func (c credential) redact(message string) string {
	if c.password != "" {
		message = redact(message, base64.StdEncoding.EncodeToString([]byte(c.username+":"+c.password)))
	}
	return redact(message, c.password, c.identityToken, c.registryToken)
}

// minRedacted is the length below which a secret is more likely to match by chance
// than to have been echoed, and hiding it would give it away.
const minRedacted = 8

func redact(message string, secrets ...string) string {
	for _, secret := range secrets {
		if len(secret) >= minRedacted {
			message = strings.ReplaceAll(message, secret, "[redacted]")
		}
	}
	return message
}
