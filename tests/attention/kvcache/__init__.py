"""Tests of attn_kvcache and flash_attn_with_kvcache."""
