package image

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/internal/redact"
)

// credential is a login to a registry. The zero value is anonymous.
type credential struct {
	username, password           string
	identityToken, registryToken string
	// email is shown to no registry, but is part of the hash.
	email string
	owner owner
}

// owner is whose a credential is, as pull records have it. At most one field is
// set. The zero value is the node, whose credentials serve every pod.
type owner struct {
	Secret         pullSecret
	ServiceAccount pullServiceAccount
}

func (o owner) isNode() bool { return o == owner{} }

// shown returns the part of c that a registry sees.
func (c credential) shown() credential {
	c.email, c.owner = "", owner{}
	return c
}

func (c credential) authConfig() *runtimeapi.AuthConfig {
	if c.shown() == (credential{}) {
		return nil
	}
	return &runtimeapi.AuthConfig{Username: c.username, Password: c.password, IdentityToken: c.identityToken, RegistryToken: c.registryToken}
}

// hash is the kubelet's credentialHash. It takes in tokens too, which the kubelet
// doesn't use: otherwise all logins by token would be equal.
func (c credential) hash() string {
	data, _ := json.Marshal(struct { // Strings always can be.
		Username      string `json:"username,omitempty"`
		Password      string `json:"password,omitempty"`
		Email         string `json:"email,omitempty"`
		IdentityToken string `json:"identitytoken,omitempty"`
		RegistryToken string `json:"registrytoken,omitempty"`
	}{c.username, c.password, c.email, c.identityToken, c.registryToken})
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

// redact hides c in a message, for runtimes pass on whatever a registry answers.
func (c credential) redact(message string) string {
	secrets := []string{c.password, c.identityToken, c.registryToken}
	if c.password != "" {
		secrets = append(secrets, base64.StdEncoding.EncodeToString([]byte(c.username+":"+c.password)))
	}
	return redact.Secrets(message, minRedacted, secrets...)
}

// minRedacted is the length below which a secret is more likely to match by chance
// than to have been echoed, and hiding it would give it away.
const minRedacted = 8
