package offline

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	keySize        = 32
	maxKeyFileSize = 4 << 10
)

// A Cipher encrypts the cache's files, as with a key in a TPM. Its methods are called
// concurrently, and must work without the network.
type Cipher interface {
	// Seal encrypts and authenticates one file's content.
	Seal(plaintext []byte) ([]byte, error)
	// Open undoes Seal. It must fail for what another key has sealed, or what has been changed.
	Open(sealed []byte) ([]byte, error)
}

// ReadKeyFile returns a cipher, AES-256-GCM, whose key is derived from a file of 32 to 4,096 random
// bytes or characters. If that is ASCII text, such as hex or base64, its byte order mark, line
// breaks and spaces don't count. A password won't do: nothing slows down guessing.
func ReadKeyFile(path string) (Cipher, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxKeyFileSize+1))
	if err != nil {
		return nil, err
	}
	if len(content) > maxKeyFileSize {
		return nil, fmt.Errorf("%s is too long for a key: it has over %d bytes", path, maxKeyFileSize)
	}
	secret := secretIn(content)
	if len(secret) < keySize {
		return nil, fmt.Errorf("%s is too short for a key: it has %d bytes or characters, and needs %d", path, len(secret), keySize)
	}

	key, err := hkdf.Key(sha256.New, secret, nil, "nodekit offline recovery", keySize)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		return nil, err
	}
	return gcm{aead}, nil
}

// secretIn drops from a text what an editor may change. Of a binary file, every byte counts.
func secretIn(content []byte) []byte {
	text, _, err := transform.Bytes(unicode.BOMOverride(encoding.Nop.NewDecoder()), content)
	secret := bytes.Join(bytes.Fields(text), nil)
	if err != nil || bytes.ContainsFunc(secret, func(r rune) bool { return r < '!' || r > '~' }) {
		return content
	}
	return secret
}

type gcm struct{ aead cipher.AEAD }

func (g gcm) Seal(plaintext []byte) ([]byte, error) {
	return g.aead.Seal(nil, nil, plaintext, nil), nil
}
func (g gcm) Open(sealed []byte) ([]byte, error) { return g.aead.Open(nil, nil, sealed, nil) }
